//! Checks that the API server is the cluster that the user named, by the UID of `kube-system`.

use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::Instant;

use crate::{
    Access, Error, ErrorKind, Result,
    internal::client::{Endpoint, ResourceClient, Shape},
};

/// This namespace cannot be deleted, so its UID lasts as long as the cluster does.
const NAMESPACE: &str = "kube-system";

/// How long a successful check holds. It expires because an address can be given to a new cluster.
const VALID_FOR: Duration = Duration::from_secs(10);

pub(super) struct ClusterUid {
    namespaces: ResourceClient,
    expected: String,
    verified_at: Mutex<Option<Instant>>,
}

#[derive(Deserialize)]
struct NamespaceFields {
    metadata: UidOnly,
}

/// An object's metadata, of which only the UID is decoded.
#[derive(Deserialize)]
pub(super) struct UidOnly {
    pub uid: String,
}

impl ClusterUid {
    /// It asks the server that `pods` asks, with the same timeout.
    pub(super) fn new(pods: &ResourceClient, expected: String) -> Self {
        let namespaces = pods.sibling(Endpoint::of::<Namespace>(&()));
        Self {
            namespaces,
            expected,
            verified_at: Mutex::new(None),
        }
    }

    pub(super) fn required_access() -> Access {
        Access::to::<Namespace>(["get"]).named(NAMESPACE)
    }

    /// Returns [`Halted`](ErrorKind::Halted) in any other cluster.
    pub(super) async fn verify(&self) -> Result<()> {
        let verified_at = *self.verified_at.lock();
        if verified_at.is_some_and(|at| at.elapsed() <= VALID_FOR) {
            return Ok(());
        }
        let found = self
            .namespaces
            .get::<NamespaceFields>(None, NAMESPACE, Shape::Metadata)
            .await
            .map_err(|error| error.only_missing(vec![Self::required_access()]))?;
        let uid = found.map(|it| it.metadata.uid).unwrap_or_default();
        if uid != self.expected {
            let message = format!(
                "this is not the pinned cluster: its {NAMESPACE} has the UID {uid:?}, not {:?}",
                self.expected
            );
            return Err(Error::new(ErrorKind::Halted, message));
        }
        *self.verified_at.lock() = Some(Instant::now());
        Ok(())
    }
}
