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

/// A Consul auth method or a Vault auth mount. Each of its tokens points to it, so a wrapper around
/// a store passes it on without knowing.
pub(crate) struct Issuer {
    /// It is unique in the process. A name is not, since two servers may use the same.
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
    /// Reads the configuration as it is now, and compares it with `cluster`. That is `None` if the
    /// inventory does not say which API server it asks.
    async fn compare(&self, cluster: Option<&Identity>) -> Result<Trusts>;
}

/// Which clusters an issuer lets log in.
#[derive(Clone, Debug)]
pub(crate) enum Trusts {
    /// This cluster, and no other.
    OnlyThisCluster,
    /// One cluster. The error says why it is not known which.
    OneCluster(Error),
    /// Perhaps several clusters, for this reason.
    SeveralClusters(String),
    /// Not this cluster, for this reason.
    AnotherCluster(String),
}

impl fmt::Debug for Issuer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
