//! Deletes, their check and the last look.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use k8s_openapi::api::{batch::v1::Job, core::v1::ConfigMap};
use kube::{ResourceExt, api::PropagationPolicy};
use kube_steady::{
    Error, ErrorKind, Result,
    testing::Fault,
    write::{Outcome, Writer},
};
use serde_json::json;
use support::cluster::pod_spec;

use super::{App, cluster, conflict, done, observe};

/// A check that gives these answers in turn, and must not be asked more often.
fn answering<const N: usize>(
    answers: [Result<bool>; N],
) -> impl AsyncFnOnce(&ConfigMap) -> Result<bool> + Clone {
    let asked = Arc::new(AtomicUsize::new(0));
    async move |_| answers[asked.fetch_add(1, SeqCst)].clone()
}

/// The same, for the check that also follows the delete.
fn looking(
    answers: [Result<bool>; 2],
) -> impl Fn(Arc<ConfigMap>) -> std::future::Ready<Result<bool>> {
    let asked = AtomicUsize::new(0);
    move |_| std::future::ready(answers[asked.fetch_add(1, SeqCst)].clone())
}

fn cannot_tell() -> Result<bool> {
    Err(Error::new(ErrorKind::Timeout, "cannot tell"))
}

#[tokio::test]
async fn only_a_yes_about_an_unchanged_object_deletes_it() {
    let cluster = cluster().await;
    cluster.config_map("a", json!({})).await;
    let maps = Writer::<ConfigMap>::new(cluster.client.clone());
    let seen = async || observe(&maps, &cluster.reference("a")).await;

    let no = maps.delete_if(seen().await, answering([Ok(false)])).await;
    assert!(matches!(no, Ok(Outcome::Kept(_))), "{no:?}");
    let failed = maps.delete_if(seen().await, answering([cannot_tell()]));
    assert_eq!(failed.await.unwrap_err().message(), "cannot tell");
    let edit_meanwhile = async |_: &ConfigMap| {
        let edit = json!({"data": {"k": "v"}});
        cluster.patch::<ConfigMap>("a", edit).await;
        Ok(true)
    };
    conflict(maps.delete_if(seen().await, edit_meanwhile).await);

    done(maps.delete_if(seen().await, answering([Ok(true)])).await);
    assert_eq!(cluster.get::<ConfigMap>("a").await, None);
}

#[tokio::test]
async fn the_last_look_puts_the_object_back_unless_it_says_yes_again() {
    let cluster = cluster().await;
    cluster.config_map("a", json!({"k": "v"})).await;
    let (faults, client) = cluster.faulty();
    let maps = Writer::<ConfigMap>::new(client);
    let seen = async || observe(&maps, &cluster.reference("a")).await;

    for (look, loses_reply) in [
        (Ok(false), false),
        (cannot_tell(), false),
        (Ok(false), true),
    ] {
        let _lost = faults.inject(Fault::LoseReply, move |it| {
            loses_reply && it.verb() == "delete"
        });
        let before = seen().await;
        let uid = before.uid();
        let outcome = maps
            .delete_with_last_look(before, looking([Ok(true), look]))
            .await;
        assert!(matches!(outcome, Ok(Outcome::Restored(_))), "{outcome:?}");
        assert_ne!(cluster.uid::<ConfigMap>("a").await, uid);
        assert_eq!(cluster.data("a").await["k"], "v");
    }
    let twice_yes = looking([Ok(true), Ok(true)]);
    done(maps.delete_with_last_look(seen().await, twice_yes).await);
    assert_eq!(cluster.get::<ConfigMap>("a").await, None);
}

#[tokio::test]
async fn the_last_look_does_not_undo_the_delete_of_someone_else() {
    let cluster = cluster().await;
    cluster.config_map("a", json!({})).await;
    let maps = Writer::<ConfigMap>::new(cluster.client.clone());
    let seen = observe(&maps, &cluster.reference("a")).await;
    cluster.delete::<ConfigMap>("a").await;
    done(
        maps.delete_with_last_look(seen, looking([Ok(true), Ok(false)]))
            .await,
    );
    assert_eq!(cluster.get::<ConfigMap>("a").await, None);
}

#[tokio::test]
async fn a_last_look_that_cannot_put_back_says_what_was_lost() {
    let cluster = cluster().await;
    cluster.config_map("a", json!({})).await;
    let account = cluster.account::<ConfigMap>(&["get", "delete"]).await;
    let maps = Writer::<ConfigMap>::new(account.client().unwrap());
    let seen = observe(&maps, &cluster.reference("a")).await;
    let outcome = maps
        .delete_with_last_look(seen, looking([Ok(true), Ok(false)]))
        .await;
    let error = outcome.unwrap_err();
    assert!(error.message().contains("was deleted"), "{error}");
    let create = cluster.access::<ConfigMap>(&["create"]);
    assert_eq!(error.missing_access(), [create]);
}

#[tokio::test]
async fn a_job_does_not_orphan_its_pods_unless_asked_to() {
    let cluster = cluster().await;
    let spec = json!({"template": {"spec": pod_spec(json!({"restartPolicy": "Never"}))}});
    let jobs = Writer::<Job>::new(cluster.client.clone());
    let job = cluster.object("a", json!({"spec": spec}));
    // With no garbage collector here, a Job that is to orphan its pods waits for ever.
    done(jobs.delete(done(jobs.create(&job).await)).await);
    assert_eq!(cluster.get::<Job>("a").await, None);

    let jobs = jobs.propagation_policy(PropagationPolicy::Orphan);
    done(jobs.delete(done(jobs.create(&job).await)).await);
    let waiting = cluster.get::<Job>("a").await.unwrap();
    assert_eq!(waiting.finalizers(), ["orphan"]);
}

#[tokio::test]
async fn a_delete_that_waits_for_a_finalizer_is_done() {
    let cluster = cluster().await;
    let fields = json!({"metadata": {"finalizers": ["example.test/other"]}, "spec": {}});
    let apps = Writer::<App>::new(cluster.client.clone());
    let app = done(apps.create(&cluster.object("a", fields)).await);
    done(apps.delete(app).await);
    let app = observe(&apps, &cluster.reference("a")).await;
    assert!(app.metadata.deletion_timestamp.is_some());
}
