//! The part of `FoundationDBCluster` that this operator reads and writes.

use std::collections::BTreeMap;

use kube::{CustomResource, ResourceExt};
use kube_steady::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize)]
#[kube(
    group = "apps.foundationdb.org",
    version = "v1beta2",
    kind = "FoundationDBCluster"
)]
#[kube(namespaced, status = "Status", schema = "disabled")]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub version: String,
    #[serde(rename = "trustedCAs")]
    pub trusted_cas: Vec<String>,
    pub main_container: Container,
    pub sidecar_container: Container,
    pub process_counts: BTreeMap<String, i64>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub enable_tls: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub required_addresses: RequiredAddresses,
    pub connection_string: String,
    pub generations: Generations,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct RequiredAddresses {
    pub tls: bool,
    #[serde(rename = "nonTLS")]
    pub non_tls: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Generations {
    pub reconciled: Option<i64>,
    pub has_extra_listeners: Option<i64>,
}

/// Every cluster has this class, and its first pods are the coordinators.
pub const STORAGE: &str = "storage";

const DEFAULT_STORAGE_COUNT: i64 = 3;

/// A higher count is surely a typing error.
const MAX_PROCESSES: i64 = 1000;

/// One expected pod.
pub struct Process {
    pub class: String,
    pub id: String,
    pub pod_name: String,
}

impl FoundationDBCluster {
    pub fn validate(&self) -> Result<()> {
        match self
            .counts()
            .into_iter()
            .find(|(_, count)| *count > MAX_PROCESSES)
        {
            Some((class, _)) => Err(Error::new(
                ErrorKind::Invalid,
                format!(
                    "processCounts.{class} is above {MAX_PROCESSES}; the running configuration \
                     stays"
                ),
            )),
            None => Ok(()),
        }
    }

    pub fn config_map_name(&self) -> String {
        format!("{}-config", self.name_any())
    }

    /// The contents of `ca-file`. A blank CA counts as no CA, since with an empty file FoundationDB could verify no
    /// peer.
    pub fn ca(&self) -> Option<String> {
        let ca = self.spec.trusted_cas.join("\n");
        if ca.trim().is_empty() { None } else { Some(ca) }
    }

    /// How many processes of each class there should be. Classes with none are left out.
    pub fn counts(&self) -> BTreeMap<&str, i64> {
        let mut counts = BTreeMap::from([(STORAGE, DEFAULT_STORAGE_COUNT)]);
        for (class, count) in &self.spec.process_counts {
            if *count > 0 {
                counts.insert(class, *count);
            }
        }
        counts
    }

    pub fn processes(&self) -> Vec<Process> {
        let mut processes = Vec::new();
        for (class, count) in self.counts() {
            for number in 1..=count {
                let id = format!("{class}-{number}");
                processes.push(Process {
                    class: class.into(),
                    pod_name: format!("{}-{}", self.name_any(), id.replace('_', "-")),
                    id,
                });
            }
        }
        processes
    }
}
