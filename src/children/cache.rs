//! The cache of one kind of child.
//!
//! It has no selector, because it must also see the objects that are in a child's way. Of those it
//! keeps only a few words.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{Stream, StreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::Deserialize;
use tokio::time::Instant;

use super::{Kind, blocked::Blocked, existing::Existing, plan};
use crate::{
    Access, Context, ReadinessGate, Result,
    internal::{
        client::{Endpoint, ResourceClient},
        informer::{EventHandler, Informer, Key, Settings},
        json::cursor::Meta,
        owners,
        text::decode_failure,
    },
};

const VERBS: &[&str] = &["get", "list", "watch", "create", "patch", "delete"];

/// A refusal can depend on more than the child, so it is not believed for ever.
const REFUSAL_HOLDS: Duration = Duration::from_secs(300);

pub(super) struct KindCache {
    pub kind: Kind,
    pub api: ResourceClient,
    informer: Informer<Index>,
}

/// What the cache has under a name.
pub(super) enum Found {
    Nothing,
    /// An object that has something to do with a parent of our kind.
    Related(Box<Existing>),
    /// Any other object. This says who controls it, if anyone does.
    Stranger(Option<Arc<str>>),
}

#[derive(Clone)]
enum Cached {
    Related(Arc<Related>),
    Stranger(Option<Arc<str>>),
}

struct Related {
    uid: String,
    /// The name of its controller, if that is of the parents' kind.
    parent: Option<String>,
    /// The UIDs that its controller reference and its label give.
    parent_uids: Vec<String>,
    json: Box<[u8]>,
}

#[derive(Default)]
struct Index {
    by_parent_uid: HashMap<String, BTreeSet<Key>>,
    /// The children that did not look as desired even in the answer to our own apply, by UID, each
    /// with its state then. Applying again would change nothing, or loop with a webhook.
    settled: HashMap<String, u64>,
    /// The children whose update the server has refused, by UID.
    immutable: HashMap<String, Immutable>,
}

struct Immutable {
    state: u64,
    field: String,
    since: Instant,
}

impl EventHandler for Index {
    type Value = Cached;

    fn changed(&mut self, key: &Key, before: Option<&Cached>, after: Option<&mut Cached>) {
        let before = before.and_then(Cached::related);
        let after = after.as_deref().and_then(Cached::related);
        for uid in before.iter().flat_map(|it| &it.parent_uids) {
            let Some(keys) = self.by_parent_uid.get_mut(uid) else {
                continue;
            };
            keys.remove(key);
            if keys.is_empty() {
                self.by_parent_uid.remove(uid);
            }
        }
        for uid in after.iter().flat_map(|it| &it.parent_uids) {
            let keys = self.by_parent_uid.entry(uid.clone()).or_default();
            keys.insert(key.clone());
        }
        if let Some(before) = before
            && after.is_none_or(|after| after.uid != before.uid)
        {
            self.settled.remove(&before.uid);
            self.immutable.remove(&before.uid);
        }
    }
}

impl KindCache {
    pub(super) fn start(
        kind: Kind,
        context: &Context,
        mut settings: Settings,
        parent: &Endpoint,
    ) -> Self {
        settings.name = Some(format!("{}/{}", parent.resource, kind.endpoint));
        settings.namespaces.take_if(|_| !kind.is_namespaced);
        let api = settings.client(context, kind.endpoint.clone(), VERBS);
        let parent = parent.clone();
        let decode = Box::new(move |meta: &Meta<'_>, json: &[u8]| Cached::new(meta, json, &parent));
        let needs = kind.endpoint.access(VERBS);
        let informer =
            Informer::start(Some(api.clone()), needs, settings, Index::default(), decode);
        Self {
            kind,
            api,
            informer,
        }
    }

    pub(super) fn gate(&self) -> impl ReadinessGate + use<> {
        self.informer.clone()
    }

    pub(super) fn required_access(&self) -> Vec<Access> {
        self.informer.required_access()
    }

    pub(super) fn check_scope(&self, namespace: Option<&str>) -> Result<()> {
        self.informer.check_scope(namespace.unwrap_or_default())
    }

    pub(super) fn get(&self, namespace: Option<&str>, name: &str) -> Result<Found> {
        let table = self.informer.read(namespace)?;
        let cached = table.get(namespace.unwrap_or_default(), name).cloned();
        drop(table);
        Ok(match cached.transpose()? {
            None => Found::Nothing,
            Some(Cached::Stranger(controller)) => Found::Stranger(controller),
            Some(Cached::Related(it)) => Found::Related(Box::new(Existing::parse(&it.json)?)),
        })
    }

    /// The objects that name `parent` as their controller, or in their label.
    pub(super) fn related_to(&self, parent: &ObjectMeta) -> Result<Vec<Existing>> {
        let namespace = parent.namespace.as_deref();
        if namespace.is_some() && !self.kind.is_namespaced {
            return Ok(Vec::new());
        }
        let table = self.informer.read(namespace)?;
        let uid = parent.uid.as_deref().unwrap_or_default();
        let keys = table.handler.by_parent_uid.get(uid).into_iter().flatten();
        let related: Vec<Arc<Related>> = keys
            .filter(|key| namespace.is_none_or(|it| it == &*key.namespace))
            .filter_map(|key| table.get(&key.namespace, &key.name)?.as_ref().ok())
            .filter_map(|cached| cached.related().cloned())
            .collect();
        drop(table);
        related.iter().map(|it| Existing::parse(&it.json)).collect()
    }

    pub(super) fn settled_state(&self, uid: &str) -> Option<u64> {
        self.informer.peek().handler.settled.get(uid).copied()
    }

    pub(super) fn settle(&self, uid: &str, state: u64) {
        let uid = uid.to_owned();
        self.informer
            .edit(|table| table.handler.settled.insert(uid, state));
    }

    /// The state in which an update of this child was lately refused, and over which field.
    pub(super) fn immutable(&self, uid: &str) -> Option<(u64, String)> {
        let table = self.informer.peek();
        let known = table.handler.immutable.get(uid)?;
        (known.since.elapsed() < REFUSAL_HOLDS).then(|| (known.state, known.field.clone()))
    }

    pub(super) fn note_immutable(&self, uid: &str, state: u64, field: String) {
        let since = Instant::now();
        let known = Immutable {
            state,
            field,
            since,
        };
        self.informer
            .edit(|table| table.handler.immutable.insert(uid.to_owned(), known));
    }

    /// For each change, the parents that it concerns, and whether it is only a first list's find.
    pub(super) fn parents_of_changes(
        &self,
        position: usize,
        blocked: Arc<Blocked>,
    ) -> impl Stream<Item = (Key, bool)> + Send + Sync + Unpin + use<> {
        self.informer.subscribe(true).flat_map(move |delta| {
            let versions = delta.before.iter().chain(&delta.after);
            let names = versions.filter_map(|cached| cached.related()?.parent.as_deref());
            let mut parents: Vec<Key> =
                names.map(|it| Key::new(&delta.key.namespace, it)).collect();
            parents.dedup();
            parents.extend(blocked.parents(&(position, delta.key)));
            let is_initial = delta.is_initial;
            stream::iter(parents.into_iter().map(move |parent| (parent, is_initial)))
        })
    }
}

/// All that is read of an object as it arrives.
#[derive(Deserialize)]
struct Head {
    metadata: HeadMeta,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct HeadMeta {
    labels: Option<HeadLabels>,
    owner_references: Option<Vec<OwnerReference>>,
}

#[derive(Deserialize)]
struct HeadLabels {
    #[serde(rename = "kube-steady/parent")]
    parent_uid: Option<String>,
}

impl Cached {
    fn new(meta: &Meta<'_>, json: &[u8], parents: &Endpoint) -> Result<Self, String> {
        let head: Head = serde_json::from_slice(&meta.without_managed_fields(json))
            .map_err(|error| decode_failure(&error))?;
        let labelled = head.metadata.labels.and_then(|it| it.parent_uid);
        let mut references = head.metadata.owner_references.into_iter().flatten();
        let controller = references.find(|it| it.controller == Some(true));
        let is_parent =
            |it: &&OwnerReference| owners::is_of_kind(it, &parents.group, &parents.kind);
        let parent = controller.as_ref().filter(is_parent);
        if parent.is_none() && labelled.is_none() {
            let words = controller.map(|it| plan::controlled_by(&it.kind, &it.name));
            return Ok(Self::Stranger(words.map(Arc::from)));
        }
        let uids = parent.map(|it| it.uid.clone()).into_iter().chain(labelled);
        let mut parent_uids: Vec<String> = uids.collect();
        parent_uids.dedup();
        Ok(Self::Related(Arc::new(Related {
            uid: meta.uid.clone().into_owned(),
            parent: parent.map(|it| it.name.clone()),
            parent_uids,
            json: json.into(),
        })))
    }

    fn related(&self) -> Option<&Arc<Related>> {
        match self {
            Self::Related(related) => Some(related),
            Self::Stranger(_) => None,
        }
    }
}
