mod attempts;
mod changes;
mod copies;
mod hierarchy;
mod isolation;
mod kinds;
mod last_look;
mod refusals;
mod restarts;
mod yielding;

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::{
    core::v1::{ConfigMap, Secret},
    rbac::v1::{Role, RoleBinding},
};
use kube::{Client, Resource, ResourceExt};
use kube_steady::{
    Cache, Error, ErrorKind, ReadinessGate, Reason, Report, Result, async_trait,
    cache::Object,
    propagation::{Propagator, Rule, Verdict},
    testing::Fault,
};
use parking_lot::Mutex;
use serde_json::json;
use support::{Cluster, LONG, cluster::Kind, eventually, hnc};

type Table = BTreeMap<(String, String), Result<Verdict>>;

/// A rule from a table of `(origin, target)`, whose cached view can be made to lag.
#[derive(Clone, Default)]
pub struct Routes {
    live: Arc<Mutex<Table>>,
    stale: Arc<Mutex<Option<Table>>>,
}

impl Routes {
    pub fn from(origin: &Cluster<'_>, targets: &[&Cluster<'_>]) -> Self {
        let routes = Self::default();
        targets
            .iter()
            .for_each(|target| routes.set(origin, target, Ok(Verdict::Belongs)));
        routes
    }

    pub fn set(&self, origin: &Cluster<'_>, target: &Cluster<'_>, verdict: Result<Verdict>) {
        self.live
            .lock()
            .insert((origin.ns.clone(), target.ns.clone()), verdict);
    }

    fn lag(&self, view: Table) {
        *self.stale.lock() = Some(view);
    }
}

#[async_trait]
impl<K: Resource + Sync> Rule<K> for Routes {
    fn targets(&self, source: &K) -> Result<Vec<String>> {
        let view = self
            .stale
            .lock()
            .clone()
            .unwrap_or_else(|| self.live.lock().clone());
        let from_here = view
            .into_iter()
            .filter(|((origin, _), _)| Some(origin) == source.meta().namespace.as_ref());
        from_here
            .filter_map(|((_, target), verdict)| {
                verdict
                    .map(|it| (it == Verdict::Belongs).then_some(target))
                    .transpose()
            })
            .collect()
    }

    async fn belongs(&self, source: &K, namespace: &str) -> Result<Verdict> {
        self.live
            .lock()
            .get(&(source.namespace().unwrap(), namespace.into()))
            .cloned()
            .unwrap_or(Ok(Verdict::DoesNotBelong))
    }

    fn rank(&self, source: &K, _: &str) -> i64 {
        source
            .annotations()
            .get("rank")
            .map_or(0, |rank| rank.parse().unwrap())
    }
}

/// A new propagator of these namespaces, as after a restart.
fn start<K: Kind + Object>(
    client: &Client,
    scope: &[&Cluster<'_>],
    routes: &Routes,
) -> Propagator<K, Routes> {
    Propagator::new(
        Cache::builder(client.clone()).namespaces(scope.iter().map(|it| &it.ns)),
        "test",
        routes.clone(),
    )
}

/// A parent and a child, and a rule between them.
struct Family {
    parent: Cluster<'static>,
    child: Cluster<'static>,
    routes: Routes,
}

impl Family {
    async fn new() -> Self {
        let parent = Cluster::shared().await;
        let child = parent.sibling().await;
        Self {
            routes: Routes::from(&parent, &[&child]),
            parent,
            child,
        }
    }

    fn through<K: Kind + Object>(&self, client: &Client) -> Propagator<K, Routes> {
        start(client, &[&self.parent, &self.child], &self.routes)
    }

    fn propagator<K: Kind + Object>(&self) -> Propagator<K, Routes> {
        self.through(&self.parent.client)
    }

    /// One sweep by a new propagator, and every reason in its report but `Current`.
    async fn sweep<K: Kind + Object>(&self) -> Vec<Reason> {
        reasons(self.propagator::<K>().sweep().await)
    }
}

fn reasons(result: Result<Report>) -> Vec<Reason> {
    let mut reasons: Vec<Reason> = result
        .unwrap()
        .entries()
        .iter()
        .map(|it| it.reason())
        .collect();
    reasons.sort();
    reasons
}
