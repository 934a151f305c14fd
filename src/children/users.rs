//! Finds a pod or a template that still needs a ConfigMap, a Secret, a ServiceAccount or a key.

use std::{collections::HashMap, time::Duration};

use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    Report, Result,
    internal::{
        client::{Items, Query, ResourceClient, UNFINISHED, access_retry},
        pod_spec::{ANY_KEY, Spec},
        recent::Recent,
    },
    scope::Scope,
};

/// A ConfigMap, Secret or ServiceAccount that a pass intends to delete, or a key that it intends to remove.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Removable {
    pub kind: String,
    pub name: String,
    pub key: Option<String>,
}

/// The pod or template that still needs an object or key, and when to check again.
#[derive(Clone)]
pub(super) struct Hold {
    pub holder: String,
    pub recheck_in: Duration,
}

/// A pod spec that a child has, or is to have.
pub(super) struct PodTemplate {
    holder: String,
    spec: Spec,
}

pub(super) struct Users {
    pods: ResourceClient,
    /// Set only if Deployments are among the children. Until a rollout ends, an old ReplicaSet may still create pods.
    replica_sets: Option<ResourceClient>,
    /// For each namespace and object or key: since when it has been in use, and by which pod.
    holds: Recent<(String, Removable), (Instant, Option<String>)>,
}

/// A search in one namespace for the *holders* of some objects or keys: the pods and templates that need them.
struct Search<'a> {
    /// The positions of the things that have no holder yet, by kind and name.
    open: HashMap<(&'a str, &'a str), HashMap<Option<&'a str>, usize>>,
    /// Each holder, and its name if it is a pod.
    found: Vec<Option<(String, Option<String>)>>,
}

impl PodTemplate {
    /// Reads the pod spec of `object`. The spec of a custom resource may use a pod's field names with other meanings.
    /// If it does not decode as a pod spec, only its `template` is read.
    pub(super) fn of(holder: String, object: &Value) -> Option<Self> {
        let spec = object.get("spec").unwrap_or(object);
        Some(Self {
            holder,
            spec: Spec::deserialize(spec)
                .or_else(|_| Spec::deserialize(&spec["template"]["spec"]))
                .ok()?,
        })
    }
}

impl Users {
    pub(super) fn new(pods: ResourceClient, replica_sets: Option<ResourceClient>) -> Self {
        Self {
            pods,
            replica_sets,
            holds: Recent::new(Duration::from_secs(180)),
        }
    }

    /// The holder of each of `things`, if it has one. The cheap checks come first: the templates, and then the pods
    /// that were holders last time. All pods are listed only if something still has no holder.
    pub(super) async fn holds(
        &self,
        namespace: &str,
        things: &[Removable],
        templates: &[PodTemplate],
    ) -> Result<Vec<Option<Hold>>> {
        let mut search = Search::new(things);
        for PodTemplate { holder, spec } in templates {
            search.look_at(spec, || (holder.clone(), None));
        }
        let last_holders = things
            .iter()
            .zip(&search.found)
            .filter(|(_, found)| found.is_none());
        let mut last_holders: Vec<String> = last_holders
            .filter_map(|(thing, _)| self.holds.get(&(namespace.into(), thing.clone()))?.1)
            .collect();
        last_holders.sort();
        last_holders.dedup();
        let unfinished = Query {
            fields: UNFINISHED.into(),
            ..Query::default()
        };
        let queries = last_holders
            .iter()
            .take(4)
            .map(|name| unfinished.clone().with_name(name))
            .collect::<Vec<_>>();
        for query in queries.iter().chain([&unfinished]) {
            search.among(&self.pods, namespace, query).await?;
        }
        if let Some(replica_sets) = &self.replica_sets {
            search
                .among(replica_sets, namespace, &Query::default())
                .await?;
        }

        let holds = things.iter().zip(search.found).map(|(thing, found)| {
            let (holder, pod) = found?;
            let (since, _) = self
                .holds
                .update((namespace.into(), thing.clone()), |last| {
                    (last.map_or_else(Instant::now, |it| it.0), pod)
                });
            Some(Hold {
                holder,
                recheck_in: recheck_in(since),
            })
        });
        Ok(holds.collect())
    }
}

/// How long to wait before polling an obstacle that no watch of ours covers. The delay grows with the time since
/// `since`.
pub(super) fn recheck_in(since: Instant) -> Duration {
    (since.elapsed() / 4).clamp(Duration::from_secs(1), Duration::from_secs(30))
}

/// Asks for another pass after `delay`. A driver then requeues the parent even if the reconcile does not return the
/// report's action.
pub(super) fn recheck(report: &mut Report, delay: Duration) {
    report.due_in(delay);
    Scope::note_recheck(delay);
}

impl<'a> Search<'a> {
    fn new(things: &'a [Removable]) -> Self {
        let mut open: HashMap<_, HashMap<_, _>> = HashMap::new();
        for (at, thing) in things.iter().enumerate() {
            open.entry((&*thing.kind, &*thing.name))
                .or_default()
                .insert(thing.key.as_deref(), at);
        }
        Self {
            open,
            found: vec![None; things.len()],
        }
    }

    /// Lists pods or ReplicaSets, unless everything has a holder already.
    async fn among(&mut self, api: &ResourceClient, namespace: &str, query: &Query) -> Result<()> {
        if !self.found.contains(&None) {
            return Ok(());
        }
        let kind = &api.endpoint.kind;
        let items = Items {
            on_item: &mut |cursor| {
                let mut spec = Spec::default();
                let (meta, _) = cursor.object_with(|cursor, member| match member {
                    "spec" => cursor.value().map(|it| spec = it),
                    _ => cursor.skip(),
                })?;
                if spec.replicas != Some(0) {
                    self.look_at(&spec, || {
                        (
                            format!("{kind} {namespace}/{}", meta.name),
                            (kind == "Pod").then(|| meta.name.to_string()),
                        )
                    });
                }
                Ok(())
            },
            on_retry: &access_retry::ignore,
            own_backoff: false,
        };
        api.list(Some(namespace), query, items).await.map(drop)
    }

    fn look_at(&mut self, spec: &Spec, holder: impl Fn() -> (String, Option<String>)) {
        let references = spec.references();
        let keys = references
            .iter()
            .map(|it| (it.kind, &*it.name, Some(&*it.key)));
        for (kind, name, key) in spec
            .objects()
            .into_iter()
            .map(|(kind, name)| (kind, name, None))
            .chain(keys)
        {
            let Some(open) = self.open.get(&(kind, name)) else {
                continue;
            };
            let of_any_key = open
                .iter()
                .filter(|(wanted, _)| wanted.is_some())
                .take(if key == Some(ANY_KEY) { usize::MAX } else { 0 });
            for at in open
                .get(&key)
                .into_iter()
                .chain(of_any_key.map(|(_, at)| at))
            {
                self.found[*at].get_or_insert_with(&holder);
            }
        }
    }
}
