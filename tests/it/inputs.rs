//! What a reconcile reads from caches is confirmed before a removal, and runs it again when it changes.

mod model;
mod removals;
mod triggers;
mod wrapper;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, channel::mpsc};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    ResourceExt,
    runtime::{controller::Action, reflector::ObjectRef},
};
use kube_steady::{
    Cache, Driver, Error, ErrorKind, ReadinessGate, Reason, Report, Result,
    cache::CacheBuilder,
    children::{ChildSet, Children},
    testing::{Fault, Faults, Injection},
    write::Barrier,
};
use serde_json::{Value, json};
use support::{Cluster, LONG, cluster::crd, eventually, soon};
use tokio::task::JoinSet;

use crate::children::{OWNER, Parent, map};

/// A parent named `p`, whose children are ConfigMaps and whose other inputs are Secrets.
struct Scene {
    cluster: Cluster<'static>,
    faults: Faults,
    barrier: Barrier,
    parents: Cache<Parent>,
    inputs: Cache<Secret>,
    children: Children<Parent>,
}

/// A driver, and the outcome of each of its reconciles.
struct Running {
    outcomes: mpsc::UnboundedReceiver<Result<Report>>,
    pokes: mpsc::UnboundedSender<ObjectRef<Parent>>,
    key: ObjectRef<Parent>,
    _task: JoinSet<usize>,
}

impl Scene {
    async fn new() -> Self {
        Self::with(|it| it, |it| it).await
    }

    async fn with(
        parents: impl FnOnce(CacheBuilder<Parent>) -> CacheBuilder<Parent>,
        inputs: impl FnOnce(CacheBuilder<Secret>) -> CacheBuilder<Secret>,
    ) -> Self {
        let cluster = Cluster::shared().await;
        cluster
            .plane
            .apply(&crd("children.test", "v1", "Parent"))
            .await
            .unwrap();
        cluster
            .create::<Parent>(
                "p",
                json!({"metadata": {"annotations": {"note": "long"}}, "spec": {"size": 0}}),
            )
            .await;
        let (faults, client) = cluster.faulty();
        let barrier = Barrier::new(client);
        let parents = parents(Cache::builder(barrier.client()).namespaces([&cluster.ns])).start();
        let by_group = |it: &Secret| it.labels().get("group").cloned();
        let inputs = inputs(
            Cache::builder(barrier.client())
                .namespaces([&cluster.ns])
                .index("group", by_group),
        )
        .start();
        let children = Children::builder(barrier.client(), OWNER)
            .namespaces([&cluster.ns])
            .kind::<ConfigMap>()
            .start();
        inputs.ready(LONG).await.unwrap();
        Self {
            cluster,
            faults,
            barrier,
            parents,
            inputs,
            children,
        }
    }

    /// Runs `reconcile` under a driver that was told of no input.
    fn run<F>(&self, reconcile: impl Fn(Arc<Parent>) -> F + Send + 'static) -> Running
    where
        F: Future<Output = Result<Report>> + Send + 'static,
    {
        let ((sender, outcomes), (pokes, poked)) = (mpsc::unbounded(), mpsc::unbounded());
        let reconcile = move |parent, _| {
            let (outcome, sender) = (reconcile(parent), sender.clone());
            async move {
                let outcome = outcome.await;
                sender.unbounded_send(outcome.clone()).ok();
                outcome.map(|_| Action::await_change())
            }
        };
        let driver = Driver::new(&self.parents)
            .filter(kube_steady::driver::predicates::generation)
            .trigger(poked)
            .depends_on(self.children.clone());
        Running {
            outcomes,
            pokes,
            key: self.cluster.reference("p"),
            _task: JoinSet::from_iter([driver.drive(reconcile, Arc::new(())).count()]),
        }
    }

    /// Keeps the children `before` until the parent's size is raised, and from then on what `after` says.
    async fn run_children(
        &self,
        before: fn() -> ChildSet,
        after: impl Fn(&Parent, &Cache<Secret>) -> Result<ChildSet> + Send + 'static,
    ) -> Running {
        let (inputs, children) = (self.inputs.clone(), self.children.clone());
        let mut running = self.run(move |parent| {
            let desired = if parent.spec.size == 0 {
                Ok(before())
            } else {
                after(&parent, &inputs)
            };
            let children = children.clone();
            async move { children.reconcile(&parent, desired?).await }
        });
        assert!(running.next().await.unwrap().changed() > 0);
        running
    }

    async fn raise_size(&self) {
        self.cluster
            .patch::<Parent>("p", json!({"spec": {"size": 1}}))
            .await;
    }

    /// Creates an input, and waits until the cache has it.
    async fn input(&self, name: &str, fields: Value) {
        self.cluster.create::<Secret>(name, fields).await;
        eventually("the cache has the input", async || {
            !matches!(self.inputs.get(&self.cluster.reference(name)), Ok(None))
        })
        .await;
    }

    fn hold(&self, resource: &'static str) -> Injection {
        self.faults
            .inject(Fault::HoldEvents, move |it| it.is("watch", resource))
    }

    async fn child_names(&self) -> Vec<String> {
        self.cluster
            .list::<ConfigMap>()
            .await
            .iter()
            .map(|it| it.name_any())
            .collect()
    }
}

impl Running {
    async fn next(&mut self) -> Result<Report> {
        soon(self.outcomes.next()).await.unwrap()
    }

    /// The first outcome that has failed or changed something.
    async fn next_notable(&mut self) -> Result<Report> {
        loop {
            match self.next().await {
                Ok(report) if report.changed() == 0 => {}
                outcome => return outcome,
            }
        }
    }

    /// Asserts that the next notable outcome is a conflict that names `input`.
    async fn assert_kept_for(&mut self, input: &str) {
        let error = self.next_notable().await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Conflict && error.message().contains(input),
            "{error}"
        );
    }

    fn poke(&self) {
        self.pokes.unbounded_send(self.key.clone()).unwrap();
    }
}

fn named(names: impl IntoIterator<Item = impl AsRef<str>>) -> ChildSet {
    ChildSet::new().with_all(names.into_iter().map(|it| map(it.as_ref(), json!({}))))
}

fn beside<K: kube::Resource<DynamicType = ()>>(parent: &Parent, name: &str) -> ObjectRef<K> {
    ObjectRef::new(name).within(&parent.namespace().unwrap())
}
