//! Ready-made predicates for [`filter`](super::Driver::filter), [`owns_if`](super::Driver::owns_if)
//! and [`watches_if`](super::Driver::watches_if).
//!
//! A predicate gets the old and the new version of an object, and says whether the change matters.
//! It is not asked about a new object, a new UID, the start of a deletion or a delete: those
//! always matter.
//!
//! ```no_run
//! # use k8s_openapi::api::apps::v1::Deployment;
//! use kube_steady::{Cache, Driver, driver::predicates::{generation, labels}};
//!
//! # fn run(deployments: Cache<Deployment>) {
//! let driver = Driver::new(&deployments).filter(|old, new| generation(old, new) || labels(old, new));
//! # }
//! ```

use kube_client::{Resource, ResourceExt};

/// The spec has changed. For a kind that has no generation, such as a ConfigMap, every change passes.
pub fn generation<K: Resource>(old: &K, new: &K) -> bool {
    let generation = new.meta().generation;
    generation.is_none() || generation != old.meta().generation
}

/// The labels have changed.
pub fn labels<K: Resource>(old: &K, new: &K) -> bool {
    old.labels() != new.labels()
}

/// The annotations have changed.
pub fn annotations<K: Resource>(old: &K, new: &K) -> bool {
    old.annotations() != new.annotations()
}
