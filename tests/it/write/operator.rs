//! The pieces together, under a stock `Controller`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::{StreamExt, channel::mpsc};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    runtime::{Controller, controller::Action, finalizer, reflector::Store},
};
use kube_steady::{
    Error, Report, Result,
    testing::{Fault, Faults},
    write::{Cleanup, Finalizer, StatusWriter},
};
use serde_json::json;
use support::{Cluster, eventually};

use super::{App, NOTHING, cluster, sent};

const NAME: &str = "example.test/cleanup";

struct Context {
    cluster: Cluster<'static>,
    finalizer: Finalizer<App>,
    status: StatusWriter<App>,
    uses_kubes_helper: bool,
    may_clean_up: AtomicBool,
    passes: AtomicUsize,
}

impl Context {
    /// Deletes the ConfigMap that has the App's name.
    async fn clean_up(&self, app: &App) -> Result<()> {
        if !self.may_clean_up.load(SeqCst) {
            return Err(Error::new(kube_steady::ErrorKind::Unavailable, "not yet"));
        }
        let maps = self.cluster.api::<ConfigMap>();
        drop(maps.delete(&app.name_any(), &Default::default()).await);
        Ok(())
    }
}

async fn reconcile(app: Arc<App>, context: Arc<Context>) -> Result<Action> {
    if context.uses_kubes_helper {
        let handle = async |event| match event {
            finalizer::Event::Apply(_) => Ok(Action::await_change()),
            finalizer::Event::Cleanup(app) => {
                let cleaned = context.clean_up(&app).await;
                cleaned.map(|()| Action::await_change())
            }
        };
        drop(finalizer(&context.cluster.api(), NAME, app, handle).await);
    } else {
        let apply = async |_| Ok(Report::default());
        let cleanup = async |app: Arc<App>| context.clean_up(&app).await.map(|()| Cleanup::Done);
        let outcome = context.finalizer.reconcile(&app, apply, cleanup).await;
        context.status.record(&app, "Reconciled", &outcome).await?;
    }
    context.passes.fetch_add(1, SeqCst);
    Ok(Action::await_change())
}

struct Operator {
    context: Arc<Context>,
    store: Store<App>,
    watch_faults: Faults,
    write_faults: Faults,
    trigger: mpsc::UnboundedSender<()>,
    task: tokio::task::JoinHandle<()>,
}

impl Operator {
    fn start(cluster: &Cluster<'static>, uses_kubes_helper: bool) -> Self {
        let (write_faults, client) = cluster.faulty();
        let context = Arc::new(Context {
            cluster: cluster.clone(),
            finalizer: Finalizer::new(client.clone(), NAME),
            status: StatusWriter::new(client).events("tester"),
            uses_kubes_helper,
            may_clean_up: AtomicBool::new(false),
            passes: AtomicUsize::new(0),
        });
        let (watch_faults, client) = cluster.faulty();
        let (trigger, triggers) = mpsc::unbounded();
        let apps = Api::<App>::namespaced(client, &cluster.ns);
        let controller = Controller::new(apps, Default::default()).reconcile_all_on(triggers);
        let store = controller.store();
        let retry = |_, _: &Error, _| Action::requeue(Duration::from_secs(1));
        let run = controller.run(reconcile, retry, context.clone());
        Self {
            context,
            store,
            watch_faults,
            write_faults,
            trigger,
            task: tokio::spawn(run.for_each(async |_| ())),
        }
    }

    async fn sees(&self, what: &str, holds: impl Fn(&App) -> bool) {
        eventually(what, async || self.store.state().iter().any(|it| holds(it))).await;
    }

    /// Waits until a pass has begun and ended.
    async fn reconciles_again(&self) {
        // The first pass to end may have begun before this call.
        for _ in 0..2 {
            let passes = self.context.passes.load(SeqCst);
            self.trigger.unbounded_send(()).unwrap();
            eventually("a pass ends", async || {
                self.context.passes.load(SeqCst) > passes
            })
            .await;
        }
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[tokio::test]
async fn a_new_object_costs_one_write_of_each_kind_and_a_restart_none() {
    let cluster = cluster().await;
    let operator = Operator::start(&cluster, false);
    cluster.create::<App>("a", json!({"spec": {}})).await;
    operator
        .sees("it has a status", |it| it.status.is_some())
        .await;
    operator.reconciles_again().await;
    let expected = ["patch apps", "patch apps/status", "create events"];
    assert_eq!(sent(&operator.write_faults), expected);

    drop(operator);
    let operator = Operator::start(&cluster, false);
    operator.reconciles_again().await;
    assert_eq!(sent(&operator.write_faults), NOTHING);
}

/// The operator's watch is held while its App is finalized by force and made again. Says whether
/// the new App's ConfigMap survives the next pass.
async fn the_namesakes_child_survives(uses_kubes_helper: bool) -> bool {
    let cluster = cluster().await;
    let operator = Operator::start(&cluster, uses_kubes_helper);
    cluster.create::<App>("a", json!({"spec": {}})).await;
    operator
        .sees("it has the finalizer", |it| !it.finalizers().is_empty())
        .await;
    cluster.delete::<App>("a").await;
    operator
        .sees("it is terminating", |it| {
            it.metadata.deletion_timestamp.is_some()
        })
        .await;

    let _held = operator
        .watch_faults
        .inject(Fault::HoldEvents, |it| it.verb() == "watch");
    let strip = json!({"metadata": {"finalizers": null}});
    cluster.patch::<App>("a", strip).await;
    let fields = json!({"metadata": {"finalizers": [NAME]}, "spec": {}});
    cluster.create::<App>("a", fields).await;
    cluster.config_map("a", json!({})).await;
    operator.reconciles_again().await;
    operator.context.may_clean_up.store(true, SeqCst);
    operator.reconciles_again().await;

    let keeps_finalizer = cluster.get::<App>("a").await.unwrap().finalizers() == [NAME];
    let keeps_child = cluster.get::<ConfigMap>("a").await.is_some();
    assert_eq!(keeps_finalizer, keeps_child);
    keeps_child
}

#[tokio::test]
async fn cleanup_never_touches_what_a_namesake_owns() {
    assert!(the_namesakes_child_survives(false).await);
}

#[tokio::test]
async fn kubes_helper_cleans_up_what_a_namesake_owns() {
    assert!(!the_namesakes_child_survives(true).await);
}
