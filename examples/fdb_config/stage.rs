//! The stages between plain text and TLS, and the configuration of each.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;

use crate::cluster::{FoundationDBCluster, STORAGE};

pub const CA_FILE: &str = "ca-file";
pub const CLUSTER_FILE: &str = "cluster-file";

/// Any two neighbouring stages can talk to each other, so pods can move one at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Plain,
    Certificates,
    BothListeners,
    TlsCoordinators,
    TlsOnly,
}

impl Stage {
    const ALL: [Self; 5] = [
        Self::Plain,
        Self::Certificates,
        Self::BothListeners,
        Self::TlsCoordinators,
        Self::TlsOnly,
    ];

    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|stage| format!("{stage:?}") == name)
    }

    /// Where the spec wants to end up.
    pub fn target(cluster: &FoundationDBCluster) -> Result<Self, &'static str> {
        let (main, sidecar) = (
            cluster.spec.main_container.enable_tls,
            cluster.spec.sidecar_container.enable_tls,
        );
        match cluster.ca() {
            None if main || sidecar => Err("enableTls needs a CA in trustedCAs"),
            None => Ok(Self::Plain),
            Some(_) => Ok(if main {
                Self::TlsOnly
            } else {
                Self::Certificates
            }),
        }
    }

    /// The stage that a ConfigMap describes. It is stored nowhere else, so it cannot be out of date.
    pub fn observed(config: &ConfigMap) -> Option<Self> {
        let data = config.data.as_ref()?;
        let (monitor, coordinators) = (data.get(&monitor_key(STORAGE))?, data.get(CLUSTER_FILE)?);
        Some(
            match (monitor.contains(":4500:tls"), monitor.contains(":4501")) {
                (true, false) => Self::TlsOnly,
                (true, true) if coordinators.contains(":tls") => Self::TlsCoordinators,
                (true, true) => Self::BothListeners,
                (false, _) if monitor.contains("tls_ca_file") => Self::Certificates,
                (false, _) => Self::Plain,
            },
        )
    }

    pub fn towards(self, target: Self) -> Self {
        let here = self as usize;
        Self::ALL[(target as usize).clamp(here.saturating_sub(1), here + 1)]
    }

    pub fn has_certificates(self) -> bool {
        self >= Self::Certificates
    }

    pub fn listens_with_tls(self) -> bool {
        self >= Self::BothListeners
    }

    pub fn listens_without_tls(self) -> bool {
        self < Self::TlsOnly
    }

    pub fn connection_string(self, cluster: &FoundationDBCluster) -> String {
        let (name, namespace) = (cluster.name_any(), cluster.namespace().unwrap_or_default());
        let port = if self >= Self::TlsCoordinators {
            "4500:tls"
        } else {
            "4501"
        };
        let storage = cluster
            .processes()
            .into_iter()
            .filter(|process| process.class == STORAGE)
            .take(3);
        let coordinators: Vec<String> = storage
            .map(|it| format!("{}.{name}.{namespace}.svc:{port}", it.pod))
            .collect();
        let id: String = cluster
            .uid()
            .unwrap_or_default()
            .chars()
            .filter(char::is_ascii_alphanumeric)
            .take(8)
            .collect();
        format!(
            "{}:{id}@{}",
            name.replace(['-', '.'], "_"),
            coordinators.join(",")
        )
    }

    /// Every key but `ca-file`.
    pub fn config(self, cluster: &FoundationDBCluster) -> BTreeMap<String, String> {
        let monitors = cluster
            .counts()
            .into_keys()
            .map(|class| (monitor_key(class), self.monitor_conf(class)));
        let fixed = [
            (CLUSTER_FILE, self.connection_string(cluster)),
            ("running-version", cluster.spec.version.clone()),
        ];
        monitors
            .chain(fixed.map(|(key, value)| (key.to_owned(), value)))
            .collect()
    }

    fn monitor_conf(self, class: &str) -> String {
        let tls = self.listens_with_tls().then_some("$FDB_PUBLIC_IP:4500:tls");
        let addresses: Vec<&str> = tls
            .into_iter()
            .chain(self.listens_without_tls().then_some("$FDB_PUBLIC_IP:4501"))
            .collect();
        let ca = if self.has_certificates() {
            "tls_ca_file = /var/input-files/ca.pem\n"
        } else {
            ""
        };
        format!(
            "[fdbserver.1]\ncommand = /usr/bin/fdbserver\ncluster_file = /var/fdb/data/fdb.cluster\n\
             seed_cluster_file = /var/input-files/fdb.cluster\npublic_address = {}\nclass = {class}\n{ca}",
            addresses.join(","),
        )
    }
}

pub fn monitor_key(class: &str) -> String {
    format!("fdbmonitor-conf-{class}")
}
