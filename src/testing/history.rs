//! What the writes of one run changed, read from the server's answers to them.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fmt,
    sync::Arc,
};

use http::StatusCode;
use kube_client::Client;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::{Request, collection::Collection, object, yaml::text};

/// A write that changed an object, as an [invariant](super::Explorer::invariant) sees it.
///
/// Refused writes, dry runs, writes that changed nothing, Events and the renewals of Leases leave
/// no record. `Debug` and `Display` never show the object's content.
#[derive(Clone)]
pub struct WriteRecord {
    pub(super) change: WriteKind,
    pub(super) collection: Collection,
    pub(super) name: String,
    pub(super) uid: String,
    object: Arc<Value>,
    step: usize,
    author: Author,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WriteKind {
    Create,
    Update,
    Delete,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Author {
    Operator,
    /// A step, or an outside edit.
    Explorer,
}

/// Something that a pod may need, which a write of the operator took away.
pub(super) struct ObservedRemoval {
    pub collection: Collection,
    pub name: String,
    /// The object before the write, if the run had written it.
    pub before: Option<Arc<Value>>,
    /// The object after the write. It is `None` after a delete.
    pub after: Option<Arc<Value>>,
    /// The pods of the namespace, just after the write.
    pub pods: Vec<Value>,
}

/// The writes of one run. Clones share them.
#[derive(Clone, Default)]
pub(super) struct History(Arc<Mutex<HistoryState>>);

#[derive(Default)]
struct HistoryState {
    records: Vec<WriteRecord>,
    /// Each object as it was last answered with, by UID.
    latest: HashMap<String, Arc<Value>>,
    /// The UID that each name had last.
    uids: HashMap<(String, Option<String>, String), String>,
    deleted: HashSet<String>,
    /// The `generateName` of each object whose name the server made up.
    prefixes: HashMap<String, String>,
    namespaces: BTreeSet<String>,
    /// Each write that the operator sent, with its step and whether it was served and changed nothing.
    attempts: Vec<(usize, Request, bool)>,
    /// The removals that have not been checked for harm yet.
    removals: Vec<ObservedRemoval>,
    step: usize,
    last_change: Option<Instant>,
    client: Option<Client>,
}

/// Adds one author's writes to a history.
#[derive(Clone)]
pub(super) struct Recorder {
    pub history: History,
    pub author: Author,
}

impl WriteRecord {
    /// What it did: `create`, `update` or `delete`. An apply is a create or an update, and an
    /// eviction is a delete.
    pub fn verb(&self) -> &str {
        match self.change {
            WriteKind::Create => "create",
            WriteKind::Update => "update",
            WriteKind::Delete => "delete",
        }
    }

    /// The object's resource, such as `pods`. It is the same for a write to a subresource.
    pub fn resource(&self) -> &str {
        &self.collection.resource
    }

    /// The object's namespace.
    pub fn namespace(&self) -> Option<&str> {
        self.collection.namespace.as_deref()
    }

    /// The object's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The object as the server answered with it. Where the answer had no object, as for most
    /// deletes, it is the one of the last write before, or `null`.
    pub fn object(&self) -> &Value {
        &self.object
    }

    /// The step during which it was made, counted from 1. A [`Scenario`](super::Scenario) has one.
    pub fn step(&self) -> usize {
        self.step
    }

    /// Whether the operator made it, and not a step or an [outside edit](super::Disruption::Edit).
    /// The writes of the cluster's own controllers are not recorded.
    pub fn by_operator(&self) -> bool {
        self.author == Author::Operator
    }
}

impl History {
    pub(super) fn recorder(&self, author: Author) -> Recorder {
        Recorder {
            history: self.clone(),
            author,
        }
    }

    pub(super) fn start_step(&self, step: usize) {
        self.0.lock().step = step;
    }

    pub(super) fn records(&self) -> Vec<WriteRecord> {
        self.0.lock().records.clone()
    }

    pub(super) fn len(&self) -> usize {
        self.0.lock().records.len()
    }

    pub(super) fn last_change(&self) -> Option<Instant> {
        self.0.lock().last_change
    }

    /// The operator's writes in `step`, each with whether it was served and changed nothing.
    pub(super) fn attempts(&self, step: usize) -> Vec<(Request, bool)> {
        let state = self.0.lock();
        let in_step = state.attempts.iter().filter(|it| it.0 == step);
        in_step
            .map(|(_, request, is_no_op)| (request.clone(), *is_no_op))
            .collect()
    }

    pub(super) fn take_removals(&self) -> Vec<ObservedRemoval> {
        std::mem::take(&mut self.0.lock().removals)
    }

    /// The namespaces that were written to.
    pub(super) fn namespaces(&self) -> Vec<String> {
        self.0.lock().namespaces.iter().cloned().collect()
    }

    /// The `generateName` from which the server made this name, if it did.
    pub(super) fn prefix_of(&self, name: &str) -> Option<String> {
        self.0.lock().prefixes.get(name).cloned()
    }

    /// Keeps the first client that is offered, with which to read the objects that were written.
    pub(super) fn offer_client(&self, client: &Client) {
        self.0.lock().client.get_or_insert_with(|| client.clone());
    }

    pub(super) fn client(&self) -> Option<Client> {
        self.0.lock().client.clone()
    }
}

impl Recorder {
    pub(super) fn record_failure(&self, request: &Request, status: StatusCode) {
        let is_no_op = request.verb() == "delete" && status == StatusCode::NOT_FOUND;
        self.history
            .0
            .lock()
            .note_attempt(request, self.author, is_no_op);
    }

    /// Notes the answer to a write that succeeded. If the operator has removed something, this also
    /// reads the pods. The operator still waits for its answer, so it has not changed them since.
    pub(super) async fn record(&self, request: &Request, status: StatusCode, body: &[u8]) {
        for mut removal in self.add(request, status, body) {
            let (Some(client), Some(namespace)) =
                (self.history.client(), &removal.collection.namespace)
            else {
                continue;
            };
            // The operator of a `Scenario` may have no permission to list pods.
            if let Ok(pods) = Collection::core("pods", namespace).list(&client).await {
                removal.pods = pods.into_items();
                self.history.0.lock().removals.push(removal);
            }
        }
    }

    fn add(&self, request: &Request, status: StatusCode, body: &[u8]) -> Vec<ObservedRemoval> {
        if request.param("dryRun").is_some() || request.collection().holds_events() {
            self.history
                .0
                .lock()
                .note_attempt(request, self.author, true);
            return Vec::new();
        }
        let subresource = request.resource().split_once('/').map(|(_, it)| it);
        let change = match (request.verb(), subresource) {
            ("delete" | "deletecollection", _) | ("create", Some("eviction")) => WriteKind::Delete,
            // A token request or the like makes no object.
            ("create", Some(_)) => return Vec::new(),
            _ if status == StatusCode::CREATED => WriteKind::Create,
            _ => WriteKind::Update,
        };
        let answer: Value = serde_json::from_slice(body).unwrap_or_default();
        let answers = match request.verb() {
            "deletecollection" => super::items(&answer["items"]).to_vec(),
            _ => vec![answer],
        };
        let mut state = self.history.0.lock();
        let earlier = state.records.len();
        for answer in answers {
            state.add(request, change, answer, self.author);
        }
        let is_no_op = state.records.len() == earlier;
        state.note_attempt(request, self.author, is_no_op);
        let added = (earlier..state.records.len()).filter(|_| self.author == Author::Operator);
        added.flat_map(|index| state.removals_by(index)).collect()
    }
}

impl HistoryState {
    fn note_attempt(&mut self, request: &Request, author: Author, is_no_op: bool) {
        if author == Author::Operator && !request.is_housekeeping() {
            self.attempts.push((self.step, request.clone(), is_no_op));
        }
    }

    /// What the record at `index` took away, of the things that a pod may need.
    fn removals_by(&self, index: usize) -> Vec<ObservedRemoval> {
        let (earlier, write) = (&self.records[..index], &self.records[index]);
        let removal = |of: &WriteRecord, before, after| ObservedRemoval {
            collection: of.collection.clone(),
            name: of.name.clone(),
            before,
            after,
            pods: Vec::new(),
        };
        let before = earlier.iter().rfind(|it| it.uid == write.uid);
        let before = before.map(|it| it.object.clone());
        let mut removals = Vec::new();
        if write.change == WriteKind::Delete {
            removals.push(removal(write, before, None));
            // The garbage collector goes on to delete what the object owned.
            for created in earlier.iter().filter(|it| it.change == WriteKind::Create) {
                let latest = &self.latest[&created.uid];
                if object::is_owned_by(latest, &write.uid) {
                    removals.push(removal(created, Some(latest.clone()), None));
                }
            }
        } else if write.change == WriteKind::Update
            && (write.collection.is_core("configmaps") || write.collection.is_core("secrets"))
            && before
                .as_ref()
                .is_none_or(|it| has_lost_a_key(it, &write.object))
        {
            removals.push(removal(write, before, Some(write.object.clone())));
        }
        let needed = [
            "configmaps",
            "secrets",
            "serviceaccounts",
            "persistentvolumeclaims",
        ];
        removals.retain(|it| {
            needed
                .iter()
                .any(|resource| it.collection.is_core(resource))
        });
        removals
    }

    fn add(&mut self, request: &Request, change: WriteKind, answer: Value, author: Author) {
        let collection = request.collection();
        let metadata = &answer["metadata"];
        let Some(name) = metadata["name"].as_str().or(request.name()) else {
            return;
        };
        let name = name.to_owned();
        if let Some(namespace) = request.namespace() {
            self.namespaces.insert(namespace.to_owned());
        }
        if let Some(prefix) = metadata["generateName"].as_str() {
            self.prefixes.insert(name.clone(), prefix.to_owned());
        }

        // A delete may be answered with a `Status`, which has the UID in its details or not at all.
        let key = (
            collection.resource.clone(),
            collection.namespace.clone(),
            name.clone(),
        );
        let uid = self.uids.entry(key).or_default();
        if let Some(given) = metadata["uid"]
            .as_str()
            .or(answer["details"]["uid"].as_str())
        {
            given.clone_into(uid);
        }
        let uid = uid.clone();

        let before = self.latest.get(&uid).cloned();
        let is_news = match (change, &before) {
            (WriteKind::Delete, _) => uid.is_empty() || self.deleted.insert(uid.clone()),
            (WriteKind::Update, Some(_)) if collection.holds_leases() => false,
            (WriteKind::Update, Some(before)) => differs(before, &answer),
            (WriteKind::Create, _) | (WriteKind::Update, None) => true,
        };
        let object = if matches!(text(&answer["kind"]), "Status" | "Scale") {
            before.unwrap_or_default()
        } else {
            Arc::new(answer)
        };
        self.latest.insert(uid.clone(), object.clone());
        if !is_news {
            return;
        }
        self.last_change = Some(Instant::now());
        self.records.push(WriteRecord {
            change,
            collection,
            name,
            uid,
            object,
            step: self.step,
            author,
        });
    }
}

fn has_lost_a_key(before: &Value, after: &Value) -> bool {
    ["data", "binaryData"].into_iter().any(|field| {
        let mut keys = before[field]
            .as_object()
            .into_iter()
            .flat_map(|it| it.keys());
        keys.any(|key| after[field].get(key).is_none())
    })
}

/// Whether a write changed the object. The one that removes the last finalizer is answered with the
/// old version, so the version alone does not tell.
fn differs(before: &Value, after: &Value) -> bool {
    let mut fields = ["resourceVersion", "finalizers"].into_iter();
    fields.any(|field| before["metadata"][field] != after["metadata"][field])
}

impl fmt::Display for WriteRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}: ", self.step)?;
        write!(f, "{} {} {}", self.verb(), self.resource(), self.name)?;
        if let Some(namespace) = self.namespace() {
            write!(f, " in {namespace}")?;
        }
        if self.by_operator() {
            write!(f, ", by the operator")?;
        }
        Ok(())
    }
}

impl fmt::Debug for WriteRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
