//! The auth method that issued a token, and what its configuration says about this cluster.
#![cfg_attr(not(any(feature = "consul", feature = "vault")), allow(dead_code))]

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use async_trait::async_trait;

use crate::{Error, Result, pods::Identity};

/// A Consul auth method or a Vault auth mount. Each token points to its issuer, so a user's wrapper
/// around a store preserves the issuer with no extra code.
pub(crate) struct Issuer {
    /// Unique in the process. The name is not unique, since two servers may use the same name.
    pub id: u64,
    /// For messages, as in `auth method "k8s"`.
    pub name: String,
    pub configuration: Box<dyn Configuration>,
}

impl Issuer {
    pub(crate) fn new(name: String, configuration: impl Configuration + 'static) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            name,
            configuration: Box::new(configuration),
        })
    }
}

/// Where an issuer's configuration is kept.
#[async_trait]
pub(crate) trait Configuration: Send + Sync {
    /// Reads the current configuration, and compares it with `cluster`. `cluster` is `None` if the
    /// inventory does not expose its API server.
    async fn compare(&self, cluster: Option<&Identity>) -> Result<Trusts>;
}

/// The clusters whose pods can log in through an issuer.
#[derive(Clone, Debug)]
pub(crate) enum Trusts {
    /// This cluster, and no other.
    OnlyThisCluster,
    /// Exactly one cluster. The error says why we cannot tell which cluster.
    OneCluster(Error),
    /// Possibly several clusters. The text says why.
    SeveralClusters(String),
    /// Not this cluster. The text says why.
    AnotherCluster(String),
}

impl fmt::Debug for Issuer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
