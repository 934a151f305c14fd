//! The annotation in which a leader says which namespaces it works in.
//!
//! Two shards that share a Lease by mistake would leave one shard's namespaces unattended, and
//! nothing else would show it.

use k8s_openapi::api::coordination::v1::Lease;
use kube_client::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::internal::{
    annotations::{self, Format},
    digest::digest,
};

const ANNOTATION: &str = "kube-steady/shard";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shard {
    format: Format,
    /// The leader that wrote the annotation. A later leader that does not know about the annotation
    /// leaves it in place, so it is valid only while this is the Lease's holder.
    holder: String,
    /// `*` for the whole cluster, or a digest of the sorted names, which may be too many to list.
    namespaces: String,
}

impl Shard {
    pub(super) fn new(holder: &str, namespaces: Option<&[String]>) -> Self {
        let digest_of = |namespaces: &[String]| {
            let mut sorted = namespaces.to_vec();
            sorted.sort();
            sorted.dedup();
            format!("{:016x}", digest(sorted.join(",").as_bytes()))
        };
        Self {
            format: Format,
            holder: holder.to_owned(),
            namespaces: namespaces.map_or("*".into(), digest_of),
        }
    }

    pub(super) fn write_to(&self, lease: &mut Lease) {
        lease
            .annotations_mut()
            .insert(ANNOTATION.into(), annotations::print(self));
    }

    /// The holder of `lease`, if it has said that it works in other namespaces than this shard.
    pub(super) fn other_leader(&self, lease: &Lease) -> Option<String> {
        let theirs: Self = annotations::parse(lease.annotations().get(ANNOTATION)?).ok()?;
        let holder = lease.spec.as_ref()?.holder_identity.as_ref()?;
        (theirs.holder == *holder && theirs.namespaces != self.namespaces).then_some(theirs.holder)
    }
}
