//! The part of `FoundationDBCluster` that this operator reads and writes.

use std::collections::BTreeMap;

use kube::{CustomResource, ResourceExt};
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
    /// The real CRD has only the fields above, and prunes this one.
    pub stage: Option<String>,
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

/// One expected pod.
pub struct Process {
    pub class: String,
    pub id: String,
    pub pod: String,
}

impl FoundationDBCluster {
    pub fn config_map_name(&self) -> String {
        format!("{}-config", self.name_any())
    }

    /// The contents of `ca-file`. FoundationDB rejects an empty one.
    pub fn ca(&self) -> Option<String> {
        Some(self.spec.trusted_cas.join("\n")).filter(|ca| !ca.trim().is_empty())
    }

    /// The classes with a count above zero, and three storage processes unless they have one.
    pub fn counts(&self) -> BTreeMap<&str, i64> {
        let given = self
            .spec
            .process_counts
            .iter()
            .filter(|(_, count)| **count > 0)
            .map(|(class, count)| (&**class, *count));
        [(STORAGE, 3)].into_iter().chain(given).collect()
    }

    pub fn processes(&self) -> Vec<Process> {
        let process = |class: &str, number: i64| {
            let id = format!("{class}-{number}");
            Process {
                class: class.into(),
                pod: format!("{}-{}", self.name_any(), id.replace('_', "-")),
                id,
            }
        };
        self.counts()
            .into_iter()
            .flat_map(|(class, count)| (1..=count).map(move |number| process(class, number)))
            .collect()
    }
}
