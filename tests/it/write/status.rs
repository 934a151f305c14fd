//! What a status writer writes, and what that costs.

use k8s_openapi::api::{core::v1::Namespace, events::v1::Event};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, ListParams, Patch},
};
use kube_steady::{
    Error, ErrorKind, Reason, Report, Result,
    testing::{Fault, Faults, Request},
    write::{StatusUpdate, StatusWriter},
};
use serde_json::{Value, json};
use support::{Cluster, logs::Logs};

use super::{App, Closed, NOTHING, cluster, sent};

const WRITE: &str = "patch apps/status";

/// The App `a`, and a status writer whose requests are recorded.
struct Scene {
    cluster: Cluster<'static>,
    faults: Faults,
    client: kube::Client,
    status: StatusWriter<App>,
}

impl Scene {
    async fn new() -> (Self, App) {
        let cluster = cluster().await;
        let app = cluster.create("a", json!({"spec": {}})).await;
        let (faults, client) = cluster.faulty();
        let status = StatusWriter::new(client.clone()).observed_generation(true);
        let scene = Self {
            cluster,
            faults,
            client,
            status,
        };
        (scene, app)
    }

    /// A writer that remembers nothing.
    fn restarted(&self) -> StatusWriter<App> {
        StatusWriter::new(self.client.clone()).observed_generation(true)
    }

    async fn app(&self) -> App {
        self.cluster.get("a").await.unwrap()
    }

    async fn edit(&self, size: u8) -> App {
        let spec = json!({"spec": {"size": size}});
        self.cluster.patch("a", spec).await
    }

    fn dynamic(&self) -> Api<DynamicObject> {
        let apps = ApiResource::erase::<App>(&());
        Api::namespaced_with(self.cluster.client.clone(), &self.cluster.ns, &apps)
    }

    async fn stored(&self) -> Value {
        self.dynamic().get("a").await.unwrap().data["status"].clone()
    }

    async fn someone_sets(&self, status: Value) {
        let patch = Patch::Merge(json!({"status": status}));
        let (api, params) = (self.dynamic(), Default::default());
        api.patch_status("a", &params, &patch).await.unwrap();
    }
}

fn ready(status: bool) -> StatusUpdate {
    StatusUpdate::new().condition("Ready", status, "Checked", "<a> & \"é\"\n\u{2028}")
}

fn old_condition(type_: &str) -> Value {
    let time = "2020-01-01T00:00:00Z";
    json!({"type": type_, "status": "True", "reason": "Old", "message": "", "lastTransitionTime": time})
}

fn failure(kind: ErrorKind, message: &str) -> Result<Report> {
    Err(Error::new(kind, message))
}

#[tokio::test]
async fn an_unchanged_status_costs_nothing_and_an_edit_one_write() {
    let (scene, app) = Scene::new().await;
    let update = || ready(true).field("url", "http://a?b&c");
    scene.status.set(&app, update()).await.unwrap();
    assert_eq!(sent(&scene.faults), [WRITE]);

    let converged = scene.app().await;
    scene.status.set(&app, update()).await.unwrap();
    scene.status.set(&converged, update()).await.unwrap();
    scene.restarted().set(&converged, update()).await.unwrap();
    assert_eq!(sent(&scene.faults), NOTHING);

    for (size, status) in [(1, scene.status.clone()), (2, scene.restarted())] {
        status.set(&scene.edit(size).await, update()).await.unwrap();
        assert_eq!(sent(&scene.faults), [WRITE]);
    }
    let stored = scene.stored().await;
    assert_eq!(stored["observedGeneration"], 3);
    assert_eq!(stored["conditions"][0]["observedGeneration"], 3);

    let removal = StatusUpdate::new().field("url", None::<String>);
    scene.status.set(&scene.app().await, removal).await.unwrap();
    assert_eq!(scene.stored().await.get("url"), None);
}

#[tokio::test]
async fn what_others_have_set_stays_even_if_our_copy_or_our_type_lacks_it() {
    let (scene, before) = Scene::new().await;
    let mut theirs = old_condition("Theirs");
    theirs["severity"] = "Info".into();
    let status = json!({"conditions": [theirs], "unknown": 1});
    scene.someone_sets(status).await;

    for (app, status) in [(before, true), (scene.app().await, false)] {
        scene.restarted().set(&app, ready(status)).await.unwrap();
        let stored = scene.stored().await;
        assert_eq!(stored["conditions"][0], theirs);
        assert_eq!(stored["conditions"][1]["status"] == "True", status);
        assert_eq!(stored["unknown"], 1);
    }
    let app = scene.app().await;
    scene.restarted().set(&app, ready(true)).await.unwrap();
    assert_eq!(scene.stored().await["conditions"][0], theirs);
}

#[tokio::test]
async fn the_transition_time_moves_only_with_the_status() {
    let (scene, _) = Scene::new().await;
    let old = old_condition("Ready");
    scene.someone_sets(json!({"conditions": [old]})).await;
    for (status, moves) in [(true, false), (false, true)] {
        let app = scene.app().await;
        scene.status.set(&app, ready(status)).await.unwrap();
        let new = &scene.stored().await["conditions"][0];
        assert_eq!(new["reason"], "Checked");
        assert_eq!(
            new["lastTransitionTime"] != old["lastTransitionTime"],
            moves
        );
    }
}

#[tokio::test]
async fn a_copy_from_before_our_last_write_never_makes_a_status_look_unchanged() {
    let (scene, app) = Scene::new().await;
    scene.status.set(&app, ready(true)).await.unwrap();
    let stale = scene.app().await;
    scene.status.set(&stale, ready(false)).await.unwrap();
    scene.status.set(&stale, ready(true)).await.unwrap();
    assert_eq!(scene.stored().await["conditions"][0]["status"], "True");
    assert_eq!(sent(&scene.faults), [WRITE; 3]);

    let lost = scene.faults.inject(Fault::LoseReply, Request::is_write);
    scene.status.set(&stale, ready(false)).await.unwrap_err();
    drop(lost);
    scene.status.set(&stale, ready(true)).await.unwrap();
    assert_eq!(scene.stored().await["conditions"][0]["status"], "True");
}

#[tokio::test]
async fn an_edit_by_someone_else_is_undone_once_our_copy_shows_it() {
    let (scene, app) = Scene::new().await;
    scene.status.set(&app, ready(true)).await.unwrap();
    scene.someone_sets(json!({"conditions": null})).await;
    let app = scene.app().await;
    scene.status.set(&app, ready(true)).await.unwrap();
    assert_eq!(scene.stored().await["conditions"][0]["status"], "True");
    assert_eq!(sent(&scene.faults), [WRITE; 2]);
}

#[tokio::test]
async fn the_generation_is_the_reconciled_one_and_never_goes_over_a_newer_one() {
    let (scene, first) = Scene::new().await;
    let second = scene.edit(1).await;
    scene.status.set(&first, ready(false)).await.unwrap();
    assert_eq!(scene.stored().await["observedGeneration"], 1);
    scene.status.set(&second, ready(true)).await.unwrap();
    let newer = scene.stored().await;
    assert_eq!(newer["observedGeneration"], 2);

    scene.status.set(&first, ready(false)).await.unwrap();
    scene.restarted().set(&first, ready(false)).await.unwrap();
    assert_eq!(scene.stored().await, newer);
}

#[tokio::test]
async fn an_object_that_is_gone_or_a_namesake_gets_no_status() {
    let (scene, app) = Scene::new().await;
    scene.cluster.delete::<App>("a").await;
    scene.status.set(&app, ready(true)).await.unwrap();
    scene.cluster.create::<App>("a", json!({"spec": {}})).await;
    scene.status.set(&app, ready(true)).await.unwrap();
    assert_eq!(scene.stored().await, Value::Null);
}

#[tokio::test]
async fn an_outcome_becomes_a_condition_and_each_transition_an_event() {
    let (scene, app) = Scene::new().await;
    let status = scene.restarted().events("tester");
    let mut blocked = Report::default();
    blocked.push(Reason::NameTaken, "Service a", "é".repeat(1000));
    for (outcome, reason) in [
        (Ok(Report::default()), "Reconciled"),
        (failure(ErrorKind::Conflict, "stale"), "Reconciled"),
        (Ok(blocked), "NameTaken"),
        (failure(ErrorKind::Rejected, "quota"), "Rejected"),
        (failure(ErrorKind::Rejected, "policy"), "Rejected"),
    ] {
        status.record(&app, "Done", &outcome).await.unwrap();
        assert_eq!(scene.stored().await["conditions"][0]["reason"], reason);
    }
    let foreign = Err(anyhow::anyhow!("disk").context("backup"));
    status.record(&app, "Done", &foreign).await.unwrap();
    let stored = scene.stored().await;
    assert_eq!(stored["conditions"][0]["message"], "backup: disk");

    let events = scene.cluster.list::<Event>().await;
    let seen: Vec<_> = events.iter().map(|it| [&it.type_, &it.reason]).collect();
    let expected = json!([
        ["Normal", "Reconciled"],
        ["Warning", "NameTaken"],
        ["Warning", "Rejected"],
        ["Warning", "Failed"]
    ]);
    assert_eq!(json!(seen), expected);
    assert_eq!(events[0].regarding.as_ref().unwrap().uid, app.metadata.uid);
}

#[tokio::test]
async fn an_error_that_reads_differently_each_time_is_no_loop() {
    let (scene, app) = Scene::new().await;
    for pass in 0..10 {
        let outcome = failure(ErrorKind::Rejected, &format!("pod a-{pass} is over quota"));
        scene.status.record(&app, "Done", &outcome).await.unwrap();
    }
    assert_eq!(sent(&scene.faults), [WRITE; 3]);
    let healed: Result<Report> = Ok(Report::default());
    scene.status.record(&app, "Done", &healed).await.unwrap();
    assert_eq!(scene.stored().await["conditions"][0]["status"], "True");
}

#[tokio::test]
async fn a_missing_right_to_events_only_warns_and_one_to_the_status_has_its_fix() {
    let (scene, app) = Scene::new().await;
    let (logs, _guard) = Logs::capture("kube_steady=warn");
    let account = scene.cluster.account::<App>(&[]).await;
    let status = StatusWriter::<App>::new(account.client().unwrap());
    let status = status.namespaces([&scene.cluster.ns]);
    let error = status.set(&app, ready(true)).await.unwrap_err();
    assert_eq!(error.missing_access(), status.required_access());

    account.grant(status.required_access()).await.unwrap();
    let status = status.events("tester");
    status.set(&app, ready(true)).await.unwrap();
    assert_eq!(scene.stored().await["conditions"][0]["status"], "True");
    assert!(logs.text().contains("cannot create events"));

    account.grant(status.required_access()).await.unwrap();
    for is_ready in [false, true] {
        status.set(&app, ready(is_ready)).await.unwrap();
    }
    assert_eq!(logs.text().matches("not published").count(), 1);
    assert!(!scene.cluster.list::<Event>().await.is_empty());
}

#[tokio::test]
async fn a_dry_run_a_closed_gate_and_bad_input_send_nothing() {
    let (scene, app) = Scene::new().await;
    let dry = scene.restarted().events("tester").dry_run(true);
    dry.set(&app, ready(true)).await.unwrap();
    let closed = scene.restarted().gate(Closed);
    for _ in 0..2 {
        let error = closed.set(&app, ready(true)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Halted);
    }
    for bad in [
        StatusUpdate::new().field("conditions", 1),
        StatusUpdate::new().condition("Ready", None, "", ""),
    ] {
        let error = scene.status.set(&app, bad).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
    }
    assert_eq!(sent(&scene.faults), NOTHING);
}

#[tokio::test]
async fn a_dynamic_kind_gets_its_status() {
    let (scene, _) = Scene::new().await;
    let apps = ApiResource::erase::<App>(&());
    let status = StatusWriter::<DynamicObject>::new_with(scene.client.clone(), apps);
    for is_ready in [true, true, false] {
        let app = scene.dynamic().get("a").await.unwrap();
        let update = ready(is_ready).field("a/b~", [1]);
        status.set(&app, update).await.unwrap();
    }
    assert_eq!(sent(&scene.faults), [WRITE; 2]);
    assert_eq!(scene.stored().await["a/b~"], json!([1]));
}

#[tokio::test]
async fn a_built_in_cluster_scoped_kind_gets_its_status_and_events() {
    let cluster = cluster().await;
    let (faults, client) = cluster.faulty();
    let status = StatusWriter::<Namespace>::new(client).events("tester");
    for is_ready in [true, true, false] {
        let namespace = cluster.namespace().await.unwrap();
        status.set(&namespace, ready(is_ready)).await.unwrap();
    }
    let status_requests = sent(&faults)
        .into_iter()
        .filter(|it| !it.ends_with("events"));
    assert_eq!(
        Vec::from_iter(status_requests),
        ["patch namespaces/status"; 2]
    );
    let stored = json!(cluster.namespace().await.unwrap().status);
    assert_eq!(stored["conditions"][0]["status"], "False");

    let events = Api::<Event>::namespaced(cluster.client.clone(), "default");
    let about_it = ListParams::default().fields(&format!("regarding.name={}", cluster.ns));
    assert!(!events.list(&about_it).await.unwrap().items.is_empty());
}

#[tokio::test]
async fn a_built_in_condition_may_lack_a_generation() {
    use k8s_openapi::api::batch::v1::Job;
    let cluster = cluster().await;
    let pod = support::cluster::pod_spec(json!({"restartPolicy": "Never"}));
    let fields = json!({"spec": {"template": {"spec": pod}}});
    let job: Job = cluster.create("a", fields).await;
    let (faults, client) = cluster.faulty();
    let status = StatusWriter::<Job>::new(client);
    status.set(&job, ready(true)).await.unwrap();
    let job = cluster.get("a").await.unwrap();
    status.set(&job, ready(true)).await.unwrap();
    assert_eq!(sent(&faults), ["patch jobs/status"]);
}

#[tokio::test]
async fn a_wrapped_conflict_leaves_the_condition_alone_too() {
    let cluster = support::Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    cluster.pod("p").await;
    let pod = cluster
        .get::<k8s_openapi::api::core::v1::Pod>("p")
        .await
        .unwrap();
    let barrier = kube_steady::write::Barrier::new(client);
    let reconcile = async {
        let pods = kube_steady::write::Writer::new(&barrier);
        let taken = pods
            .create(&pod)
            .await?
            .into_result()
            .map(|_| Report::default());
        let wrapped = anyhow::Context::context(taken, "while reconciling");
        StatusWriter::new(&barrier)
            .record(&pod, "Reconciled", &wrapped)
            .await
    };
    barrier.scope(reconcile).await.unwrap();
    assert_eq!(faults.writes().len(), 1, "only the create");
}

#[tokio::test]
async fn a_condition_that_cannot_hold_a_generation_is_not_written_again_after_a_restart() {
    use k8s_openapi::api::batch::v1::Job;
    let cluster = support::Cluster::shared().await;
    let spec = support::cluster::pod_spec(json!({"restartPolicy": "Never"}));
    cluster
        .create::<Job>("j", json!({"spec": {"template": {"spec": spec}}}))
        .await;
    for expected in [1, 0] {
        let (faults, client) = cluster.faulty();
        let job = cluster.get::<Job>("j").await.unwrap();
        let update = StatusUpdate::new().condition("Seen", true, "Seen", "");
        StatusWriter::new(client).set(&job, update).await.unwrap();
        assert_eq!(faults.writes().len(), expected);
    }
}
