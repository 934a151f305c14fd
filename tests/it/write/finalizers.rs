//! When a finalizer is added and removed, and which closure runs.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::api::{core::v1::ConfigMap, rbac::v1::ClusterRole};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject},
};
use kube_steady::{
    ErrorKind, Report,
    cache::Object,
    testing::{Fault, Request},
    write::{Cleanup, Finalizer},
};
use serde_json::json;
use support::{Cluster, unique};

use super::{App, Closed, NOTHING, cluster, sent};

const OURS: &str = "example.test/ours";
const THEIRS: &str = "example.test/theirs";

/// Reconciles `object` with a cleanup that succeeds, and says which closure ran.
async fn ran<K: Object>(finalizer: &Finalizer<K>, object: &K) -> kube_steady::Result<&'static str> {
    let ran = Mutex::new("neither");
    let apply = async |_| {
        *ran.lock().unwrap() = "apply";
        Ok::<_, kube_steady::Error>(Report::default())
    };
    let cleanup = async |_| {
        *ran.lock().unwrap() = "cleanup";
        Ok(Cleanup::Done)
    };
    let object = Arc::new(object.clone());
    let outcome = finalizer.reconcile(&object, apply, cleanup).await;
    let ran = ran.into_inner().unwrap();
    outcome.map(|_| ran)
}

async fn app_with(cluster: &Cluster<'_>, finalizers: &[&str]) -> App {
    let fields = json!({"metadata": {"finalizers": finalizers}, "spec": {}});
    cluster.create("a", fields).await
}

async fn terminating_with(cluster: &Cluster<'_>, finalizers: &[&str]) -> App {
    app_with(cluster, finalizers).await;
    cluster.delete::<App>("a").await;
    cluster.get("a").await.unwrap()
}

async fn finalizers(cluster: &Cluster<'_>) -> Vec<String> {
    cluster.get::<App>("a").await.unwrap().finalizers().into()
}

async fn set_finalizers(cluster: &Cluster<'_>, finalizers: &[&str]) {
    let patch = json!({"metadata": {"finalizers": finalizers}});
    cluster.patch::<App>("a", patch).await;
}

async fn lives_and_dies<K>(cluster: &Cluster<'_>, api: Api<K>, dyntype: K::DynamicType, new: K)
where
    K: Object + serde::Serialize + std::fmt::Debug,
{
    let (faults, client) = cluster.faulty();
    let finalizer = Finalizer::new_with(client, OURS, dyntype);
    let verbs = || -> Vec<String> {
        let sent = sent(&faults).into_iter();
        sent.map(|it| it.split(' ').take(1).collect()).collect()
    };
    let created = api.create(&Default::default(), &new).await.unwrap();
    let name = created.name_any();
    assert_eq!(ran(&finalizer, &created).await.unwrap(), "apply");
    assert_eq!(verbs(), ["patch"]);

    let converged = api.get(&name).await.unwrap();
    assert_eq!(ran(&finalizer, &converged).await.unwrap(), "apply");
    assert_eq!(verbs(), NOTHING);

    api.delete(&name, &Default::default()).await.unwrap();
    let terminating = api.get(&name).await.unwrap();
    assert_eq!(ran(&finalizer, &terminating).await.unwrap(), "cleanup");
    assert_eq!(verbs(), ["get", "patch"]);
    assert!(api.get_opt(&name).await.unwrap().is_none());
    assert_eq!(ran(&finalizer, &terminating).await.unwrap(), "neither");
}

#[tokio::test]
async fn every_kind_is_finalized_with_the_fewest_requests() {
    let cluster = cluster().await;
    let map: ConfigMap = cluster.object("a", json!({}));
    lives_and_dies(&cluster, cluster.api(), (), map).await;
    let app: App = cluster.object("a", json!({"spec": {}}));
    lives_and_dies(&cluster, cluster.api(), (), app).await;

    let apps = ApiResource::erase::<App>(&());
    let api = Api::namespaced_with(cluster.client.clone(), &cluster.ns, &apps);
    lives_and_dies(&cluster, api, apps.clone(), DynamicObject::new("a", &apps)).await;
    let mut role = ClusterRole::default();
    role.metadata.name = Some(unique("finalized"));
    lives_and_dies(&cluster, Api::all(cluster.client.clone()), (), role).await;
}

#[tokio::test]
async fn apply_runs_only_once_the_finalizer_is_known_to_be_stored() {
    let cluster = cluster().await;
    let app = Arc::new(app_with(&cluster, &[]).await);
    let (faults, client) = cluster.faulty();
    let finalizer = Finalizer::<App>::new(client, OURS);
    for fault in [Fault::Status(500), Fault::LoseReply] {
        let _fault = faults.inject(fault, Request::is_write);
        let apply = async |_| panic!("apply has run");
        let cleanup = async |_| panic!("cleanup has run");
        let outcome: anyhow::Result<_> = finalizer.reconcile(&app, apply, cleanup).await;
        outcome.unwrap_err();
    }
    assert_eq!(ran(&finalizer, &app).await.unwrap(), "apply");
    assert_eq!(finalizers(&cluster).await, [OURS]);
}

#[tokio::test]
async fn a_stale_copy_neither_drops_a_finalizer_nor_marks_another_object() {
    let cluster = cluster().await;
    let stale = app_with(&cluster, &[]).await;
    let finalizer = Finalizer::new(cluster.client.clone(), OURS);
    set_finalizers(&cluster, &[THEIRS]).await;
    assert_eq!(ran(&finalizer, &stale).await.unwrap(), "apply");
    assert_eq!(finalizers(&cluster).await, [THEIRS, OURS]);

    set_finalizers(&cluster, &[THEIRS]).await;
    let before_the_delete = cluster.get("a").await.unwrap();
    cluster.delete::<App>("a").await;
    assert_eq!(
        ran(&finalizer, &before_the_delete).await.unwrap(),
        "neither"
    );

    set_finalizers(&cluster, &[]).await;
    assert_eq!(ran(&finalizer, &stale).await.unwrap(), "neither");
    app_with(&cluster, &[]).await;
    assert_eq!(ran(&finalizer, &stale).await.unwrap(), "neither");
    assert_eq!(finalizers(&cluster).await, NOTHING);
}

#[tokio::test]
async fn only_our_finalizer_is_removed_and_cleanup_runs_once() {
    let cluster = cluster().await;
    let app = terminating_with(&cluster, &["example.test/first", OURS, THEIRS]).await;
    let finalizer = Finalizer::<App>::new(cluster.client.clone(), OURS);
    let cleanup = async |_| {
        set_finalizers(&cluster, &[OURS, THEIRS]).await;
        anyhow::Ok(Cleanup::Done)
    };
    let app = Arc::new(app);
    let outcome = finalizer.reconcile(&app, async |_| panic!("apply has run"), cleanup);
    assert_eq!(outcome.await.unwrap().changed(), 1);
    assert_eq!(finalizers(&cluster).await, [THEIRS]);
    assert_eq!(ran(&finalizer, &app).await.unwrap(), "neither");
}

#[tokio::test]
async fn the_finalizer_stays_while_cleanup_fails_or_is_unfinished() {
    let cluster = cluster().await;
    let app = Arc::new(terminating_with(&cluster, &[OURS]).await);
    let edit = json!({"spec": {"size": 7}});
    cluster.patch::<App>("a", edit).await;
    let finalizer = Finalizer::<App>::new(cluster.client.clone(), OURS);
    let apply = async |_| panic!("apply has run");

    let fail = async |live: Arc<App>| anyhow::bail!("size {}", live.spec.size);
    let error = finalizer.reconcile(&app, apply, fail).await.unwrap_err();
    assert_eq!(error.to_string(), "size 7");
    let delay = Duration::from_secs(9);
    let wait = async |_| anyhow::Ok(Cleanup::RetryAfter(delay));
    let report = finalizer.reconcile(&app, apply, wait).await.unwrap();
    assert_eq!(report.requeue_after(), Some(delay));
    assert_eq!(report.condition("Done", None, &[]).status, "Unknown");
    assert_eq!(finalizers(&cluster).await, [OURS]);
}

#[tokio::test]
async fn a_closed_gate_a_bad_name_or_a_failed_read_runs_nothing_and_a_dry_run_writes_nothing() {
    let cluster = cluster().await;
    let (faults, client) = cluster.faulty();
    let finalizer = Finalizer::<App>::new(client.clone(), OURS);
    let dry = finalizer.clone().dry_run(true);
    let app = app_with(&cluster.sibling().await, &[]).await;
    assert_eq!(ran(&dry, &app).await.unwrap(), "apply");
    let app = terminating_with(&cluster, &[OURS]).await;
    assert_eq!(ran(&dry, &app).await.unwrap(), "neither");

    let _unreadable = faults.inject(Fault::respond(404, "<html>"), |it| it.is("get", "apps"));
    let app = Arc::new(app);
    for (finalizer, kind) in [
        (finalizer.clone().gate(Closed), ErrorKind::Halted),
        (Finalizer::new(client, "cleanup"), ErrorKind::Invalid),
        (finalizer, ErrorKind::NotServed),
    ] {
        let apply = async |_| panic!("apply has run");
        let cleanup = async |_| panic!("cleanup has run");
        let outcome: kube_steady::Result<_> = finalizer.reconcile(&app, apply, cleanup).await;
        assert_eq!(outcome.unwrap_err().kind(), kind);
    }
    assert_eq!(faults.writes(), []);
}

#[tokio::test]
async fn the_fix_of_a_refusal_is_the_required_access() {
    let cluster = cluster().await;
    let app = terminating_with(&cluster, &[OURS]).await;
    let account = cluster.account::<App>(&[]).await;
    let finalizer = Finalizer::<App>::new(account.client().unwrap(), OURS);
    let finalizer = finalizer.namespaces([&cluster.ns]);
    let error = ran(&finalizer, &app).await.unwrap_err();
    assert_eq!(error.missing_access(), finalizer.required_access());
    account.grant(finalizer.required_access()).await.unwrap();
    assert_eq!(ran(&finalizer, &app).await.unwrap(), "cleanup");
}
