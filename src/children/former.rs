//! Finds the children of kinds that an earlier release of the operator declared, and the running release does not.
//!
//! Each write of a child records the declared kinds in its annotation, so the remaining children tell a later
//! release what to look for. Such a kind is not watched. It is listed once in each namespace.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use super::{annotation::OWNER_LABEL, existing::Existing, kind::Kind};
use crate::{
    ErrorKind, Result,
    internal::{
        client::{Endpoint, Query, ResourceClient, Shape},
        recent::Recent,
    },
};

/// After a fatal error such as a 403, the kind is not listed again for this long.
const RETRY_FAILED_LIST_AFTER: Duration = Duration::from_secs(600);

/// The kinds that each `Children` in this process declares. A kind that has moved from one `Children` to another is
/// still declared.
static DECLARED: Mutex<Vec<Weak<DeclaredKinds>>> = Mutex::new(Vec::new());

struct DeclaredKinds {
    owner: String,
    parents: String,
    resources: BTreeSet<String>,
}

/// A resource, and a namespace or the whole cluster.
type ListScope = (String, Option<String>);
/// Children by the UID of their parent.
type Leftovers = HashMap<String, Vec<Arc<Existing>>>;

pub(super) struct FormerKinds {
    declared: Arc<DeclaredKinds>,
    /// The record of the declared kinds.
    pub record: String,
    /// `None` stands for the whole cluster.
    namespaces: Option<Vec<String>>,
    found: Mutex<HashMap<ListScope, Leftovers>>,
    failures: Recent<ListScope, crate::Error>,
    /// This lock keeps the passes of many parents from sending the same list request at once.
    listing: tokio::sync::Mutex<()>,
}

/// Formats a kind as an entry of the record, such as `apps/v1 deployments Deployment`.
pub(super) fn entry_of(kind: &Kind) -> String {
    let Endpoint {
        resource,
        kind: name,
        ..
    } = &kind.endpoint;
    let cluster = if kind.is_namespaced { "" } else { " cluster" };
    let prune = kind
        .prune
        .map_or("", |prune| if prune { " prune" } else { " keep" });
    format!(
        "{} {resource} {name}{cluster}{prune}",
        kind.endpoint.api_version()
    )
}

/// Parses a record into its kinds.
pub(super) fn kinds_in(record: &str) -> impl Iterator<Item = Kind> {
    record.split(',').filter_map(|entry| {
        let words: Vec<&str> = entry.split(' ').collect();
        let [api_version, resource, name, ref flags @ ..] = words[..] else {
            return None;
        };
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let mut kind = Kind::new(
            Endpoint::new(group, version, resource, name),
            !flags.contains(&"cluster"),
        );
        kind.prune = flags
            .iter()
            .find(|it| matches!(**it, "prune" | "keep"))
            .map(|it| *it == "prune");
        Some(kind)
    })
}

impl FormerKinds {
    pub(super) fn new(
        owner: &str,
        parents: &Endpoint,
        kinds: &[Kind],
        namespaces: Option<Vec<String>>,
    ) -> Self {
        let resources = kinds.iter().map(|it| it.endpoint.to_string()).collect();
        let declared = Arc::new(DeclaredKinds {
            owner: owner.into(),
            parents: parents.to_string(),
            resources,
        });
        let mut all = DECLARED.lock();
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&declared));
        let entries: BTreeSet<String> = kinds.iter().map(entry_of).collect();
        Self {
            declared,
            record: Vec::from_iter(entries).join(","),
            namespaces,
            found: Mutex::default(),
            failures: Recent::new(RETRY_FAILED_LIST_AFTER),
            listing: tokio::sync::Mutex::default(),
        }
    }

    /// The kinds in `records` that are no longer declared. If the records disagree on pruning, the children of the kind
    /// are kept.
    pub(super) fn among(&self, records: &[String]) -> Vec<Kind> {
        let mut kinds: Vec<Kind> = records
            .iter()
            .flat_map(|it| kinds_in(it))
            .filter(|it| !self.is_declared(it))
            .collect();
        kinds.sort_by_cached_key(|it| {
            (
                it.endpoint.to_string(),
                it.prune.map_or(1, |prune| u8::from(prune) * 2),
            )
        });
        kinds.dedup_by_key(|it| it.endpoint.to_string());
        kinds
    }

    /// The children of a former kind that a parent in `namespace` still has.
    pub(super) async fn children(
        &self,
        api: &ResourceClient,
        kind: &Kind,
        uid: &str,
        namespace: Option<&str>,
    ) -> Result<Vec<Arc<Existing>>> {
        let namespaces = match (namespace, &self.namespaces) {
            (Some(_), _) if !kind.is_namespaced => Vec::new(),
            (_, Some(watched)) if kind.is_namespaced => watched
                .iter()
                .filter(|it| namespace.is_none_or(|own| own == *it))
                .cloned()
                .map(Some)
                .collect(),
            _ => vec![None],
        };
        let mut children = Vec::new();
        for namespace in namespaces {
            let scope = (kind.endpoint.to_string(), namespace);
            let _one_at_a_time = self.listing.lock().await;
            if !self.found.lock().contains_key(&scope) {
                let found = self.list(api, &scope).await?;
                self.found.lock().insert(scope.clone(), found);
            }
            children.extend(
                self.found
                    .lock()
                    .get(&scope)
                    .and_then(|it| it.get(uid))
                    .into_iter()
                    .flatten()
                    .cloned(),
            );
        }
        Ok(children)
    }

    /// Notes the outcome of deleting a child. After a failure the kind is listed again.
    pub(super) fn note_delete(&self, kind: &Kind, child: &Existing, outcome: &Result<()>) {
        let resource = kind.endpoint.to_string();
        self.found.lock().retain(|scope, leftovers| {
            if scope.0 != resource || (scope.1.is_some() && scope.1 != child.namespace) {
                return true;
            }
            if let Some(siblings) = child
                .controller
                .as_ref()
                .and_then(|it| leftovers.get_mut(&it.uid))
            {
                siblings.retain(|it| it.uid != child.uid);
            }
            if let Err(error) = outcome
                && error.kind() == ErrorKind::Forbidden
            {
                self.failures.set(scope.clone(), error.clone());
            }
            outcome.is_ok()
        });
    }

    async fn list(&self, api: &ResourceClient, scope: &ListScope) -> Result<Leftovers> {
        if let Some(error) = self.failures.get(scope) {
            return Err(error);
        }
        let query = Query {
            labels: format!("{OWNER_LABEL}={}", self.declared.owner),
            shape: Shape::Metadata,
            ..Query::default()
        };
        let listed = match api.list_json(scope.1.as_deref(), &query).await {
            Err(error) if error.kind() == ErrorKind::NotServed => Vec::new(),
            Err(error) if error.is_fatal() => {
                tracing::warn!(%error, "the children of a kind that is no longer declared cannot be pruned");
                self.failures.set(scope.clone(), error.clone());
                return Err(error);
            }
            listed => listed?,
        };
        let mut leftovers = Leftovers::new();
        for json in listed {
            let child = Existing::parse(&json)?;
            if let Some(controller) = &child.controller {
                leftovers
                    .entry(controller.uid.clone())
                    .or_default()
                    .push(child);
            }
        }
        Ok(leftovers)
    }

    fn is_declared(&self, kind: &Kind) -> bool {
        let (ours, resource) = (&self.declared, kind.endpoint.to_string());
        let is_sibling =
            |it: &Arc<DeclaredKinds>| it.owner == ours.owner && it.parents == ours.parents;
        ours.resources.contains(&resource)
            || DECLARED
                .lock()
                .iter()
                .filter_map(Weak::upgrade)
                .filter(is_sibling)
                .any(|it| it.resources.contains(&resource))
    }
}
