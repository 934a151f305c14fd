//! Which objects a driver reconciles. A finalizer records that on each object, so that the same driver can clean
//! up after an object that has left its selector.

use std::collections::BTreeSet;

use kube_client::core::ObjectMeta;
use parking_lot::Mutex;

use crate::internal::{annotations::PREFIX, digest::digest, labels};

pub(crate) struct Selection {
    /// The resource, as in `deployments.apps`.
    pub resource: String,
    /// The label selector of the driver's cache. It is empty if there is none.
    pub labels: String,
    /// The finalizers that the driver's reconciles are known to use.
    pub finalizers: Mutex<BTreeSet<String>>,
}

impl Selection {
    /// Whether this driver cleans up after the objects that were last reconciled under the selector `recorded`. A
    /// new release of the operator may have changed the selector, so a selector that also matches the objects of
    /// `recorded` counts too.
    pub(crate) fn succeeds(&self, recorded: &str) -> bool {
        self.labels == recorded
            || labels::matches(&self.labels, &labels::example(recorded)) == Some(true)
    }

    /// The annotation that has the selector under which `finalizer` was last reconciled. It is part of the stored format.
    pub(crate) fn annotation(finalizer: &str) -> String {
        format!("{PREFIX}selector-{:016x}", digest(finalizer.as_bytes()))
    }

    /// The selector that an object's [annotation](Self::annotation) records for `finalizer`.
    pub(crate) fn recorded_on<'a>(object: &'a ObjectMeta, finalizer: &str) -> Option<&'a str> {
        object
            .annotations
            .as_ref()?
            .get(&Self::annotation(finalizer))
            .map(String::as_str)
    }
}
