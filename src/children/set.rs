//! The children that a caller wants a parent to have.

use std::{any::TypeId, fmt, sync::Arc};

use kube_client::Resource;
use kube_runtime::reflector::ObjectRef;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    cache::Object,
    internal::{barrier::Stamp, client::Endpoint, key::Key},
};

pub(super) type ReadyWhen = Arc<dyn Fn(&Value) -> bool + Send + Sync>;

/// Everything that one parent should own. A child that is not in the set is pruned.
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
    pub(super) members: Vec<SetMember>,
    pub(super) inputs: Vec<ExplicitInput>,
    /// The number of the last stage.
    pub(super) stage: usize,
}

#[derive(Debug)]
pub(super) struct SetMember {
    pub child: Child,
    /// The number of replicas, or `None` for a single named child.
    pub count: Option<usize>,
    pub stage: usize,
}

/// An object that the desired set was computed from.
#[derive(Debug)]
pub(super) struct ExplicitInput {
    pub endpoint: Endpoint,
    pub key: Key,
    /// The resource version that the caller saw, or `None` if the object did not exist.
    pub version: Option<Stamp>,
}

impl ChildSet {
    /// No children.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a child: any object, or a [`Child`] with options. A child with no namespace goes into its parent's
    /// namespace. Its owner reference is added for you, and its status is ignored.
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
    /// A replica that is terminating does not count, and a pod that has failed or been evicted is replaced. When there
    /// are too many replicas, the least ready and the newest are deleted first. One pass at most doubles or halves a
    /// large number of replicas, and its report then asks for another pass.
    pub fn replicas(self, template: impl Into<Child>, count: usize) -> Self {
        self.add(template.into(), Some(count))
    }

    /// Begins a new stage. The children that are added after this call are not created or changed until all earlier
    /// children are [ready](Child::ready_when). Nothing is pruned meanwhile.
    pub fn then(mut self) -> Self {
        self.stage += 1;
        self
    }

    /// Names an object that this set depends on, and that did not come from a [`Cache`](crate::Cache). `seen` is `None`
    /// if the object was missing. Nothing is removed unless a live read shows that the object is unchanged. That needs
    /// the verb `get` on it, which is not in [`required_access`](super::Children::required_access).
    pub fn confirm<K: Object>(mut self, reference: &ObjectRef<K>, seen: Option<&K>) -> Self {
        self.inputs.push(ExplicitInput {
            endpoint: Endpoint::of::<K>(&reference.dyntype),
            key: Key::new(
                reference.namespace.as_deref().unwrap_or_default(),
                &reference.name,
            ),
            version: seen
                .map(|it| Stamp::of(it.meta().resource_version.as_deref().unwrap_or_default())),
        });
        self
    }

    /// The children that were added as a `K`, in their order. A template of replicas is listed once.
    pub fn list<K: DeserializeOwned + 'static>(&self) -> Vec<K> {
        let children = self
            .members
            .iter()
            .map(|it| &it.child)
            .filter(|it| it.type_id == TypeId::of::<K>());
        children
            .filter_map(|it| serde_json::from_slice(&it.json).ok())
            .collect()
    }

    /// The set as YAML documents, for a snapshot test. A comment gives each child's stage and options. The
    /// values of Secrets are left out.
    #[cfg(feature = "testing")]
    pub fn to_yaml(&self) -> String {
        self.members.iter().map(SetMember::to_yaml).collect()
    }

    fn add(mut self, child: Child, count: Option<usize>) -> Self {
        let stage = self.stage;
        self.members.push(SetMember {
            child,
            count,
            stage,
        });
        self
    }
}

#[cfg(feature = "testing")]
impl SetMember {
    fn to_yaml(&self) -> String {
        let Self {
            child,
            count,
            stage,
        } = self;
        let mut json = crate::internal::json::without_nulls(
            serde_json::from_slice(&child.json).unwrap_or_default(),
        );
        json.sort_all_objects();
        if json["kind"] == "Secret" {
            for map in ["data", "stringData"] {
                let values = json
                    .get_mut(map)
                    .and_then(Value::as_object_mut)
                    .into_iter()
                    .flat_map(|it| it.values_mut());
                values.for_each(|value| *value = "(omitted)".into());
            }
        }
        let options = [
            Some(format!("stage {}", stage + 1)),
            count.map(|count| format!("{count} replicas")),
            child.is_create_only.then(|| "create only".into()),
            child
                .run_input
                .as_ref()
                .map(|input| format!("runs once for {input:?}")),
            (!child.yielded.is_empty()).then(|| format!("yields {:?}", child.yielded)),
        ];
        let options: Vec<String> = options.into_iter().flatten().collect();
        format!(
            "---\n# {}\n{}",
            options.join(", "),
            serde_saphyr::to_string(&json).unwrap_or_default()
        )
    }
}

/// A desired object with its options. It is made [from](From) any object.
#[must_use]
pub struct Child {
    /// The object as JSON. This is empty if the object does not serialize.
    pub(super) json: Vec<u8>,
    pub(super) namespace: Option<String>,
    pub(super) name: Option<String>,
    pub(super) generate_name: Option<String>,
    pub(super) run_input: Option<String>,
    pub(super) type_id: TypeId,
    pub(super) is_create_only: bool,
    pub(super) yielded: Vec<String>,
    pub(super) ready_when: Option<ReadyWhen>,
}

impl<K: Resource + Serialize + 'static> From<K> for Child {
    fn from(object: K) -> Self {
        Self {
            json: serde_json::to_vec(&object).unwrap_or_default(),
            namespace: object.meta().namespace.clone(),
            name: object.meta().name.clone(),
            generate_name: object.meta().generate_name.clone(),
            run_input: None,
            type_id: TypeId::of::<K>(),
            is_create_only: false,
            yielded: Vec::new(),
            ready_when: None,
        }
    }
}

impl Child {
    /// Creates the child if it is missing, and never changes it afterwards. The desired content may differ from pass to
    /// pass, as a generated password does. A create-only Secret that leaves the set is [protected](super::Kind::prune),
    /// since its content could never be made again.
    pub fn create_only(mut self) -> Self {
        self.is_create_only = true;
        self
    }

    /// Runs a Job once for this parent and this `input`, such as the version that it migrates to.
    ///
    /// When the Job finishes, its outcome is recorded in the parent's annotation `kube-steady/runs`, which needs the
    /// verb `patch` on the parent. Only then does its `ttlSecondsAfterFinished` take effect. The Job is not created
    /// again, even if someone deletes it. A new input replaces the Job once the last run has finished.
    pub fn run_once(mut self, input: impl fmt::Display) -> Self {
        self.run_input = Some(input.to_string());
        self
    }

    /// Leaves these fields to others, such as `/spec/replicas` to an autoscaler. A new child starts
    /// with your value, if you give one. An existing child keeps the value that it has.
    ///
    /// Each field is a JSON pointer, in which `~1` stands for a `/` in a key. A pointer may lead through a list by an
    /// index, but may not end at a list item.
    pub fn yield_fields(mut self, pointers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.yielded.extend(pointers.into_iter().map(Into::into));
        self
    }

    /// Sets the rule for when the child is ready. Later [stages](ChildSet::then) wait for that, and surplus replicas
    /// that are not ready are deleted first. A child is never ready while it is terminating, does not decode as a `K`,
    /// or has a generation that its controller has not seen. The default rules are:
    ///
    /// | Kind | Ready when | Failed when |
    /// |---|---|---|
    /// | Deployment, StatefulSet, ReplicaSet, DaemonSet | Every pod is available, and as up to date as the update strategy makes it | A Deployment has passed its progress deadline |
    /// | Job | It is complete | It has failed |
    /// | Pod | It is ready, or has succeeded | It has failed, or is in `CrashLoopBackOff` |
    /// | PersistentVolumeClaim | It is bound | |
    /// | CustomResourceDefinition | It is established | Its names are not accepted |
    /// | Any other built-in kind | It exists | |
    /// | A custom kind | Its condition `Ready` is true. Without one, its conventional conditions such as `Available` or `Accepted` are. A kind with no status subresource is ready once it exists | `Stalled` or `Failed` is true, or `Succeeded` is false |
    ///
    /// A child that has failed and is not ready is reported as [`ChildFailed`](crate::Reason::ChildFailed).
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
            .field("name", &self.name.as_ref().or(self.generate_name.as_ref()))
            .finish_non_exhaustive()
    }
}
