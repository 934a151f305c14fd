//! The stages between plain text and TLS, and the configuration of each.

use std::{cmp::Ordering, collections::BTreeMap};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;

use crate::cluster::{FoundationDBCluster, STORAGE};

pub const CA_FILE: &str = "ca-file";
pub const CLUSTER_FILE: &str = "cluster-file";

const COORDINATORS: usize = 3;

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
    pub fn target(cluster: &FoundationDBCluster) -> Self {
        if cluster.spec.main_container.enable_tls {
            Self::TlsOnly
        } else if cluster.spec.sidecar_container.enable_tls || cluster.ca().is_some() {
            Self::Certificates
        } else {
            Self::Plain
        }
    }

    /// The CA that the pods of this stage mount. TLS needs none, since the image may bring its own.
    pub fn ca(self, cluster: &FoundationDBCluster, stored: Option<&ConfigMap>) -> Option<String> {
        // While TLS is being turned off, the spec may have no CA any more, and peers must still be verified.
        let stored = stored.filter(|_| self > Self::target(cluster));
        let last_ca = || stored?.data.as_ref()?.get(CA_FILE).cloned();
        cluster
            .ca()
            .or_else(last_ca)
            .filter(|_| self.has_certificates())
    }

    /// The stage that a ConfigMap describes. It is derived and not stored, so it cannot be out of
    /// date.
    pub fn observed(config: &ConfigMap) -> Option<Self> {
        let data = config.data.as_ref()?;
        let monitor = data.get(&monitor_key(STORAGE))?;
        let coordinators = data.get(CLUSTER_FILE)?;
        let listens_with_tls = monitor.contains(":4500:tls");
        let listens_without_tls = monitor.contains(":4501");
        let stage = match (listens_with_tls, listens_without_tls) {
            (true, false) => Self::TlsOnly,
            (true, true) if coordinators.contains(":tls") => Self::TlsCoordinators,
            (true, true) => Self::BothListeners,
            (false, _) if monitor.contains("\ntls_") => Self::Certificates,
            (false, _) => Self::Plain,
        };
        Some(stage)
    }

    /// The neighbouring stage on the way to `target`, or this one if it is the target.
    pub fn towards(self, target: Self) -> Self {
        match target.cmp(&self) {
            Ordering::Greater => Self::ALL[self as usize + 1],
            Ordering::Less => Self::ALL[self as usize - 1],
            Ordering::Equal => self,
        }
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
        let name = cluster.name_any();
        let namespace = cluster.namespace().unwrap_or_default();
        let port = if self >= Self::TlsCoordinators {
            "4500:tls"
        } else {
            "4501"
        };
        let coordinators: Vec<String> = cluster
            .processes()
            .iter()
            .filter(|process| process.class == STORAGE)
            .take(COORDINATORS)
            .map(|process| format!("{}.{name}.{namespace}.svc:{port}", process.pod_name))
            .collect();
        let description = name.replace(['-', '.'], "_");
        let uid = cluster.uid().unwrap_or_default();
        let id: String = uid
            .chars()
            .filter(char::is_ascii_alphanumeric)
            .take(8)
            .collect();
        format!("{description}:{id}@{}", coordinators.join(","))
    }

    /// The keys of the ConfigMap.
    pub fn config(
        self,
        cluster: &FoundationDBCluster,
        ca: Option<&str>,
    ) -> BTreeMap<String, String> {
        let mut data = BTreeMap::from([
            (CLUSTER_FILE.into(), self.connection_string(cluster)),
            ("running-version".into(), cluster.spec.version.clone()),
        ]);
        for class in cluster.counts().into_keys() {
            data.insert(monitor_key(class), self.monitor_conf(class, ca.is_some()));
        }
        data.extend(ca.map(|ca| (CA_FILE.into(), ca.into())));
        data
    }

    fn monitor_conf(self, class: &str, has_ca: bool) -> String {
        let mut addresses = Vec::new();
        if self.listens_with_tls() {
            addresses.push("$FDB_PUBLIC_IP:4500:tls");
        }
        if self.listens_without_tls() {
            addresses.push("$FDB_PUBLIC_IP:4501");
        }
        let mut conf = format!(
            "[fdbserver.1]\ncommand = /usr/bin/fdbserver\ncluster_file = \
             /var/fdb/data/fdb.cluster\nseed_cluster_file = \
             /var/input-files/fdb.cluster\npublic_address = {}\nclass = {class}\n",
            addresses.join(","),
        );
        if self.has_certificates() {
            conf.push_str("tls_verify_peers = Check.Valid=1\n");
        }
        if has_ca {
            conf.push_str("tls_ca_file = /var/input-files/ca.pem\n");
        }
        conf
    }
}

pub fn monitor_key(class: &str) -> String {
    format!("fdbmonitor-conf-{class}")
}
