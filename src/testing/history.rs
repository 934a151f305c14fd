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

use super::{Request, collection::Collection, yaml::text};

/// A write that changed an object, as an [invariant](super::Explorer::invariant) sees it.
///
/// Refused writes, dry runs, writes that changed nothing, Events and the renewals of Leases leave
/// no record. `Debug` and `Display` never show the object's content.
#[derive(Clone)]
pub struct WriteRecord {
    pub(super) change: Change,
    pub(super) collection: Collection,
    pub(super) name: String,
    pub(super) uid: String,
    object: Arc<Value>,
    step: usize,
    author: Author,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    Create,
    Update,
    Delete,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Author {
    Operator,
    /// A step, or the explorer in the part of the garbage collector.
    Explorer,
}

/// The writes of one run. Clones share them.
#[derive(Clone, Default)]
pub(super) struct History(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    records: Vec<WriteRecord>,
    /// Each object as it was last answered with, by UID.
    latest: HashMap<String, Arc<Value>>,
    /// The UID that each name had last.
    uids: HashMap<(String, Option<String>, String), String>,
    deleted: HashSet<String>,
    /// The `generateName` of each object whose name the server made up.
    prefixes: HashMap<String, String>,
    namespaces: BTreeSet<String>,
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
            Change::Create => "create",
            Change::Update => "update",
            Change::Delete => "delete",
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

    /// Whether the operator made it, and not a step or the garbage collection that follows one.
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

    pub(super) fn last_change(&self) -> Option<Instant> {
        self.0.lock().last_change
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
    /// Notes the answer to a write that succeeded.
    pub(super) fn record(&self, request: &Request, status: StatusCode, body: &[u8]) {
        if request.param("dryRun").is_some() || request.collection().holds_events() {
            return;
        }
        let subresource = request.resource().split_once('/').map(|(_, it)| it);
        let change = match (request.verb(), subresource) {
            ("delete" | "deletecollection", _) | ("create", Some("eviction")) => Change::Delete,
            // A token request or the like makes no object.
            ("create", Some(_)) => return,
            _ if status == StatusCode::CREATED => Change::Create,
            _ => Change::Update,
        };
        let answer: Value = serde_json::from_slice(body).unwrap_or_default();
        let mut state = self.history.0.lock();
        if request.verb() != "deletecollection" {
            return state.add(request, change, answer, self.author);
        }
        for item in answer["items"].as_array().cloned().unwrap_or_default() {
            state.add(request, change, item, self.author);
        }
    }
}

impl State {
    fn add(&mut self, request: &Request, change: Change, answer: Value, author: Author) {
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
            (Change::Delete, _) => uid.is_empty() || self.deleted.insert(uid.clone()),
            (Change::Update, Some(_)) if collection.holds_leases() => false,
            (Change::Update, Some(before)) => differs(before, &answer),
            (Change::Create, _) | (Change::Update, None) => true,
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
