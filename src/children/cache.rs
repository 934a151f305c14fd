//! The cache of one kind of child. It watches only the objects that have our label.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use futures::{Stream, StreamExt, stream};

use super::{
    annotation::{OWNER_LABEL, PARENT_LABEL},
    existing::Existing,
    kind::Kind,
    memory::{KindMemory, ReplicaGroup},
};
use crate::{
    Access, Context, Error, ErrorKind, ReadinessGate, Result,
    internal::{
        client::{Endpoint, Query, ResourceClient},
        informer::{EventHandler, Informer, Key, Settings, Table},
        json::cursor::Meta,
        owners,
    },
    scope::{Answer, IndexKey, Question},
};

const VERBS: &[&str] = &["get", "list", "watch", "create", "patch", "delete"];
/// The index key of the children that have no controller.
const ORPHANS: &str = "";
/// Each release of an operator records one list of kinds, so more lists than this can only come from forged
/// annotations.
const MAX_RECORDED_LISTS: usize = 64;

pub(super) struct KindCache {
    pub kind: Kind,
    pub api: ResourceClient,
    pub memory: Arc<KindMemory>,
    informer: Informer<ParentIndex>,
}

#[derive(Clone)]
struct Cached {
    child: Arc<Existing>,
    /// The parent UIDs from the child's controller reference and from its parent label.
    parents: Arc<[IndexKey]>,
}

struct ParentIndex {
    by_parent: HashMap<Arc<str>, BTreeMap<Key, Arc<Existing>>>,
    memory: Arc<KindMemory>,
}

impl EventHandler for ParentIndex {
    type Value = Cached;

    fn index_keys(value: &Cached) -> &[IndexKey] {
        &value.parents
    }

    fn selector_of((_, uid): &IndexKey) -> Option<String> {
        Some(format!("{PARENT_LABEL}={uid}"))
    }

    fn changed(&mut self, key: &Key, before: Option<&Cached>, after: Option<&mut Cached>) {
        for (_, uid) in before.iter().flat_map(|it| &*it.parents) {
            if self
                .by_parent
                .get_mut(uid)
                .is_some_and(|it| it.remove(key).is_some() && it.is_empty())
            {
                self.by_parent.remove(uid);
            }
        }
        if let Some(Cached { child, parents }) = after.as_deref() {
            for (_, uid) in &**parents {
                self.by_parent
                    .entry(uid.clone())
                    .or_default()
                    .insert(key.clone(), child.clone());
            }
            self.note_kinds(child);
            if before.is_none()
                && let Some(template) = template_of(child)
            {
                self.memory.forget_unlabelled(template, &child.name);
            }
        }
        if let Some(Cached { child, .. }) = before
            && after.is_none_or(|it| it.child.uid != child.uid)
        {
            self.note_departure(child);
        }
    }
}

impl ParentIndex {
    fn note_kinds(&self, child: &Existing) {
        let mut recorded = self.memory.recorded_kinds.lock();
        if let Some(kinds) = child.annotation().and_then(|it| it.kinds.as_ref())
            && recorded.len() < MAX_RECORDED_LISTS
            && !recorded.contains(kinds)
        {
            recorded.insert(kinds.clone());
        }
    }

    /// A watch with a label selector reports a child that loses our label as deleted. A named child is found again by
    /// its name. A replica has a generated name, so that name must be remembered.
    fn note_departure(&self, child: &Existing) {
        self.memory.settled.lock().remove(&child.uid);
        let may_exist = self.memory.deleted.remove(&child.uid).is_none() && !child.is_terminating;
        if let Some(template) = template_of(child).filter(|_| may_exist) {
            self.memory.note_unlabelled(template, &child.name);
        }
    }

    fn children_of(&self, uid: &str, namespace: Option<&str>) -> Vec<Arc<Existing>> {
        let all = self.by_parent.get(uid).into_iter().flatten();
        all.filter(|(key, _)| namespace.is_none() || key.namespace() == namespace)
            .map(|(_, child)| child.clone())
            .collect()
    }
}

impl KindCache {
    pub(super) fn start(
        kind: Kind,
        context: &Context,
        mut settings: Settings,
        parent: &Endpoint,
        owner: &str,
    ) -> Self {
        settings.name = Some(format!("{}/{}", parent.resource, kind.endpoint));
        settings.namespaces.take_if(|_| !kind.is_namespaced);
        settings.query.labels = format!("{OWNER_LABEL}={owner}");
        // Every API server serves the core group, so a 404 for it comes from something else.
        settings.is_optional = !kind.endpoint.group.is_empty();
        let api = settings.client(context, kind.endpoint.clone(), VERBS);
        let memory = Arc::new(KindMemory::new());
        let index = ParentIndex {
            by_parent: HashMap::new(),
            memory: memory.clone(),
        };
        let decode = Box::new(|_: &Meta<'_>, json: &[u8]| Cached::new(json));
        let informer = Informer::start(
            Some(api.clone()),
            kind.endpoint.access(VERBS),
            settings,
            index,
            decode,
        );
        Self {
            kind,
            api,
            memory,
            informer,
        }
    }

    pub(super) fn gate(&self) -> impl ReadinessGate + use<> {
        self.informer.clone()
    }

    pub(super) fn required_access(&self) -> Vec<Access> {
        self.informer.required_access()
    }

    /// The permissions that a role or a binding needs if it grants more than the operator holds.
    pub(super) fn escalation(&self) -> Vec<Access> {
        self.kind
            .endpoint
            .escalation()
            .iter()
            .flat_map(|it| self.informer.scoped(it))
            .collect()
    }

    pub(super) fn check_scope(&self, namespace: Option<&str>) -> Result<()> {
        self.informer.check_scope(namespace.unwrap_or_default())
    }

    pub(super) fn is_served(&self, namespace: Option<&str>) -> Result<bool> {
        self.informer
            .is_served(namespace.filter(|_| self.kind.is_namespaced))
    }

    /// The cached child of this name, whichever parent it belongs to.
    pub(super) fn find(&self, key: &Key) -> Result<Option<Arc<Existing>>> {
        if !self.informer.peek_served(key.namespace()) && !self.is_served(key.namespace())? {
            let message = format!(
                "{} is not served; is its CRD installed?",
                self.kind.endpoint
            );
            return Err(Error::new(ErrorKind::NotServed, message));
        }
        get(&*self.informer.read(key.namespace())?, key)
    }

    /// Like [`find`](Self::find), and records the read as an input of the current reconcile.
    pub(super) fn get(&self, key: &Key) -> Result<Option<Arc<Existing>>> {
        self.informer.tracked(
            Question::Object(key.clone()),
            Answer::Whole,
            |table, _| get(table, key),
            Ok,
        )
    }

    /// Asks the API server for the child of this name that the parent `uid` controls, whatever its labels are.
    /// `namespace` is the parent's.
    pub(super) async fn find_live(
        &self,
        uid: &str,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Option<Arc<Existing>>> {
        let namespaces = match namespace {
            Some(_) if !self.kind.is_namespaced => Vec::new(),
            Some(namespace) => vec![Some(namespace.to_owned())],
            None => self.informer.namespaces(),
        };
        let query = Query::default().with_name(name);
        for namespace in namespaces.iter().map(Option::as_deref) {
            if !self.is_served(namespace)? {
                continue;
            }
            for json in self.api.list_json(namespace, &query).await? {
                let child = Existing::parse(&json)?;
                if child.is_controlled_by(uid) {
                    return Ok(Some(child));
                }
            }
        }
        Ok(None)
    }

    /// The objects that name a parent as their controller, or in their label. With an `answer`, the read is
    /// recorded in the current scope.
    pub(super) fn related_to(
        &self,
        uid: &str,
        namespace: Option<&str>,
        answer: Option<Answer>,
    ) -> Result<Vec<Arc<Existing>>> {
        if namespace.is_some() && !self.kind.is_namespaced {
            return Ok(Vec::new());
        }
        let Some(answer) = answer else {
            return Ok(self
                .informer
                .read(namespace)?
                .handler
                .children_of(uid, namespace));
        };
        let question = Question::Index(namespace.map(Arc::from), (0, uid.into()));
        self.informer.tracked(
            question,
            answer,
            |table, _| Ok(table.handler.children_of(uid, namespace)),
            Ok,
        )
    }

    /// The objects with our label and no controller.
    pub(super) fn orphans(&self, namespace: Option<&str>) -> Result<Vec<Arc<Existing>>> {
        Ok(self
            .informer
            .read(namespace)?
            .handler
            .children_of(ORPHANS, namespace))
    }

    /// For each change of a child, yields its controllers of the kind `parents`, from before and after the change.
    pub(super) fn parents_of_changes(
        &self,
        parents: Endpoint,
    ) -> impl Stream<Item = ChildChange> + Send + Sync + Unpin + use<> {
        let resource = self.kind.endpoint.to_string();
        self.informer.subscribe(true).flat_map(move |delta| {
            let controllers = delta
                .before
                .iter()
                .chain(&delta.after)
                .filter_map(|it| it.child.controller.as_ref());
            let controllers =
                controllers.filter(|it| owners::is_of_kind(it, &parents.group, &parents.kind));
            let mut keys: Vec<Key> = controllers
                .map(|it| Key::new(&delta.key.namespace, &it.name))
                .collect();
            keys.dedup();
            let child: Arc<str> = format!("{resource} {}", delta.key).into();
            let is_initial = delta.is_initial;
            stream::iter(keys.into_iter().map(move |parent| ChildChange {
                parent,
                child: child.clone(),
                is_initial,
            }))
        })
    }
}

/// A change of a child.
pub(crate) struct ChildChange {
    pub parent: Key,
    /// The child's resource and key, for a tracing span.
    pub child: Arc<str>,
    /// Whether the child has not changed, and was only found by the cache's first list.
    pub is_initial: bool,
}

fn template_of(replica: &Existing) -> Option<ReplicaGroup> {
    let prefix = Key::new(
        replica.namespace.as_deref().unwrap_or_default(),
        replica.generate_name.as_ref()?,
    );
    Some((replica.controller.as_ref()?.uid.clone(), prefix))
}

fn get(table: &Table<ParentIndex>, key: &Key) -> Result<Option<Arc<Existing>>> {
    let cached = table.get(&key.namespace, &key.name).cloned().transpose()?;
    Ok(cached.map(|it| it.child))
}

impl Cached {
    fn new(json: &[u8]) -> Result<Self, String> {
        let child = Existing::parse(json).map_err(|error| error.message().to_owned())?;
        let controller = child.controller.as_ref().map_or(ORPHANS, |it| &it.uid);
        let labelled = child
            .parent_uid
            .as_deref()
            .filter(|uid| *uid != controller && *uid != ORPHANS);
        let parents = labelled
            .into_iter()
            .chain([controller])
            .map(|uid| (0, uid.into()))
            .collect();
        Ok(Self { child, parents })
    }
}
