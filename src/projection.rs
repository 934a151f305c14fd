//! Keeps a ConfigMap or Secret up to date, and never removes a key that a pod still needs.
//!
//! When a key that a pod lists in a volume's `items` goes missing, the kubelet stops updating that
//! whole volume. The pod stays Ready, and only an Event shows the problem.
//!
//! ```no_run
//! use k8s_openapi::api::core::v1::ConfigMap;
//! use kube::runtime::controller::Action;
//! use kube_steady::projection::{Desired, Projector, Workloads};
//!
//! # type Cluster = ConfigMap;
//! # async fn run(client: kube::Client, wanted: ConfigMap, cluster: Cluster)
//! # -> kube_steady::Result<Action> {
//! let usage = Workloads::builder(client.clone()).namespaces(["shop"]).start();
//! let projector = Projector::<ConfigMap, _>::new(client, "my-operator", usage);
//!
//! // In your reconcile function. A key that `wanted` no longer has stays while it is in use.
//! let report = projector.reconcile(Desired::new(wanted).owned_by(&cluster)).await?;
//! Ok(report.action())
//! # }
//! ```

pub(crate) mod annotation;
mod content;
mod desired;
mod key_use;
mod limits;
mod metadata;
mod ownership;
mod plan;
mod projector;
mod usage;
mod workloads;

use k8s_openapi::api::core::v1::Pod;

pub use self::{
    content::Projectable,
    desired::Desired,
    key_use::KeyUse,
    projector::Projector,
    usage::{KeySource, KeyUsage},
    workloads::{Workloads, WorkloadsBuilder},
};
pub use crate::internal::pod_spec::Need;
use crate::internal::pod_spec::Spec;

/// Returns the `pods` in which no container mounts `key` of the ConfigMap or Secret `name` as a
/// file. An operator can use this to delay a step until a rollout is complete.
///
/// The function looks only at pod specs. If a running pod mounts a whole object, a new key or value
/// takes up to about a minute to reach its files. With a `subPath`, the change arrives only when
/// the container restarts.
///
/// ```
/// # use k8s_openapi::api::core::v1::{ConfigMap, Pod};
/// # let pods = [Pod::default()];
/// let behind = kube_steady::projection::not_mounting::<ConfigMap>(&pods, "db-config", "ca-file");
/// assert_eq!(behind.len(), 1);
/// ```
pub fn not_mounting<'a, K: Projectable>(
    pods: impl IntoIterator<Item = &'a Pod>,
    name: &str,
    key: &str,
) -> Vec<&'a Pod> {
    let mounts = |pod: &Pod| {
        pod.spec
            .as_ref()
            .and_then(Spec::of)
            .is_some_and(|spec| spec.mounts(K::KIND_NAME, name, key))
    };
    pods.into_iter().filter(|pod| !mounts(pod)).collect()
}
