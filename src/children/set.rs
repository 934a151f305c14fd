//! The children that a caller wants a parent to have.

use std::{any::TypeId, fmt, sync::Arc};

use kube_client::Resource;
use kube_runtime::reflector::ObjectRef;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{cache::Object, internal::client::Endpoint};

pub(super) type ReadyWhen = Arc<dyn Fn(&Value) -> bool + Send + Sync>;

/// Everything that one parent should own. What is not in it is pruned.
///
/// ```
/// # use k8s_openapi::api::{apps::v1::Deployment, batch::v1::Job, core::v1::Secret};
/// use kube_steady::children::{Child, ChildSet};
///
/// # let (password, migration, web) = (Secret::default(), Job::default(), Deployment::default());
/// let desired = ChildSet::new()
///     .with(Child::from(password).create_only())
///     .with(migration)
///     .then() // once the Job is complete
///     .with(Child::from(web).yield_fields(["/spec/replicas"]));
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct ChildSet {
    pub(super) members: Vec<Member>,
    pub(super) inputs: Vec<Input>,
    stage: usize,
}

#[derive(Debug)]
pub(super) struct Member {
    pub child: Child,
    /// How many there are to be, if they are interchangeable.
    pub count: Option<usize>,
    pub stage: usize,
}

/// An object that the desired set was computed from.
#[derive(Debug)]
pub(super) struct Input {
    pub endpoint: Endpoint,
    pub namespace: Option<String>,
    pub name: String,
    /// Its resource version, if it existed.
    pub version: Option<String>,
}

impl ChildSet {
    /// No children.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a child: any object, or a [`Child`] with options. With no namespace it is in its
    /// parent's. Its owner reference is added for you, and its status is ignored.
    pub fn with(self, child: impl Into<Child>) -> Self {
        self.add(child.into(), None)
    }

    /// Adds each of `children`, which may be an `Option`.
    pub fn with_all(self, children: impl IntoIterator<Item = impl Into<Child>>) -> Self {
        children.into_iter().fold(self, Self::with)
    }

    /// Adds `count` interchangeable children. `template` has no name, and a `generateName` that no
    /// other template of its kind in the set has.
    ///
    /// One that is terminating does not count. A surplus goes least ready and newest first. One
    /// pass creates or deletes at most 100, and the report then falls due again.
    pub fn replicas(self, template: impl Into<Child>, count: usize) -> Self {
        self.add(template.into(), Some(count))
    }

    /// Begins a stage. What is added from here on is not created or changed until all that was
    /// added before is [ready](Child::ready_when), and nothing is pruned meanwhile.
    pub fn then(mut self) -> Self {
        self.stage += 1;
        self
    }

    /// Names another object that this set depends on, as you saw it: `None` if it was missing. Nothing
    /// is deleted unless a live read shows it the same. That needs the verb `get` on it, which is not
    /// in [`required_access`](super::Children::required_access).
    pub fn confirm<K: Object>(mut self, reference: &ObjectRef<K>, seen: Option<&K>) -> Self {
        let version = seen.map(|it| it.meta().resource_version.clone().unwrap_or_default());
        self.inputs.push(Input {
            endpoint: Endpoint::of::<K>(&reference.dyntype),
            namespace: reference.namespace.clone(),
            name: reference.name.clone(),
            version,
        });
        self
    }

    fn add(mut self, child: Child, count: Option<usize>) -> Self {
        let stage = self.stage;
        self.members.push(Member {
            child,
            count,
            stage,
        });
        self
    }
}

/// A desired object with its options. It is made [from](From) any object.
#[must_use]
pub struct Child {
    /// It is null if the object does not serialize.
    pub(super) json: Value,
    pub(super) type_id: TypeId,
    pub(super) is_create_only: bool,
    pub(super) yielded: Vec<String>,
    pub(super) ready_when: Option<ReadyWhen>,
}

impl<K: Resource + Serialize + 'static> From<K> for Child {
    fn from(object: K) -> Self {
        Self {
            json: serde_json::to_value(object).unwrap_or_default(),
            type_id: TypeId::of::<K>(),
            is_create_only: false,
            yielded: Vec::new(),
            ready_when: None,
        }
    }
}

impl Child {
    /// Creates it if it is missing, and never changes it afterwards. It may differ from pass to pass,
    /// as a generated password does.
    pub fn create_only(mut self) -> Self {
        self.is_create_only = true;
        self
    }

    /// Leaves these fields to others, such as `/spec/replicas` to an autoscaler. A new child starts
    /// with your value, if you give one. An existing child keeps the value that it has.
    ///
    /// Each is a JSON pointer, in which `~1` stands for a `/` in a key. It may lead through a list
    /// by an index, and may not end at an item of one.
    pub fn yield_fields(mut self, pointers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.yielded.extend(pointers.into_iter().map(Into::into));
        self
    }

    /// Says when it is ready, for later [stages](ChildSet::then) and for the order of a surplus. It
    /// is never ready while it is terminating, does not decode as a `K`, or has a
    /// `status.observedGeneration` behind its generation. The default is:
    ///
    /// | Kind | Ready when |
    /// |---|---|
    /// | Deployment, StatefulSet, ReplicaSet, DaemonSet | Every pod is up to date and available |
    /// | Job | It is complete |
    /// | Pod | It is ready, or has succeeded |
    /// | PersistentVolumeClaim | It is bound |
    /// | CustomResourceDefinition | It is established |
    /// | Any other built-in kind | It exists |
    /// | A custom kind | Its condition `Ready` is true, and not of an older generation |
    pub fn ready_when<K: DeserializeOwned>(
        mut self,
        is_ready: impl Fn(&K) -> bool + Send + Sync + 'static,
    ) -> Self {
        let on_json = move |json: &Value| K::deserialize(json).is_ok_and(|it| is_ready(&it));
        self.ready_when = Some(Arc::new(on_json));
        self
    }
}

/// Leaves out the content, which may be secret.
impl fmt::Debug for Child {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Child")
            .field("kind", &self.json["kind"].as_str())
            .field("name", &self.json["metadata"]["name"].as_str())
            .finish_non_exhaustive()
    }
}
