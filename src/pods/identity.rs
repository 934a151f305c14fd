//! Reads the facts that distinguish this cluster from others: the UID of `kube-system`, the keys
//! that sign the cluster's service account tokens, and the UIDs of its service accounts. These
//! reads send only names, never a credential from an auth method.
#![cfg_attr(not(feature = "consul"), allow(dead_code))]

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use serde::Deserialize;
use tokio::{sync::Mutex, time::Instant};

use crate::{
    Access, Error, ErrorKind, Result,
    internal::client::{Endpoint, ResourceClient, Shape},
};

/// This namespace cannot be deleted, so its UID lasts as long as the cluster does.
const NAMESPACE: &str = "kube-system";

/// Where an API server publishes its keys. By default every service account may read them.
const KEYS_PATH: &str = "/openid/v1/jwks";

/// How long a result is reused. Results expire because an address can be given to a new cluster.
const VALID_FOR: Duration = Duration::from_secs(10);

pub(crate) struct Identity {
    namespaces: ResourceClient,
    /// The UID that the user expects.
    pinned: Option<String>,
    uid: RecentReads<(), String>,
    keys: RecentReads<(), Arc<KeySet>>,
    accounts: RecentReads<(String, String), Option<String>>,
}

/// A JSON Web Key Set.
#[derive(Deserialize)]
pub(crate) struct KeySet {
    pub keys: Vec<PublicKey>,
}

/// A JSON Web Key. The numbers are in base64url: `n` for RSA, and `x` and `y` for a curve.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PublicKey {
    pub kid: String,
    pub n: String,
    pub x: String,
    pub y: String,
}

#[derive(Deserialize)]
struct WithUid {
    metadata: Uid,
}

#[derive(Deserialize)]
struct Uid {
    uid: String,
}

impl Identity {
    /// The reads go to the same server as those of `api`, with the same timeout.
    pub(super) fn new(api: &ResourceClient, pinned: Option<String>) -> Self {
        Self {
            namespaces: api.sibling(Endpoint::of::<Namespace>(&())),
            pinned,
            uid: RecentReads::new(),
            keys: RecentReads::new(),
            accounts: RecentReads::new(),
        }
    }

    /// The permission that [`uid`](Self::uid) needs.
    pub(super) fn required_access() -> Access {
        Access::to::<Namespace>(["get"]).named(NAMESPACE)
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.pinned.is_some()
    }

    /// The UID of `kube-system`. Returns [`Halted`](ErrorKind::Halted) if the user has set another
    /// UID with `cluster_uid`.
    pub(crate) async fn uid(&self) -> Result<String> {
        let read = async {
            let found = read_uid(&self.namespaces, None, NAMESPACE).await;
            let found = found.map_err(|it| it.only_missing(vec![Self::required_access()]))?;
            let message = format!("this cluster has no namespace {NAMESPACE}");
            found.ok_or_else(|| Error::new(ErrorKind::NotFound, message))
        };
        let uid = self.uid.get((), |_| false, read).await?;
        if let Some(pinned) = self.pinned.as_ref().filter(|pinned| **pinned != uid) {
            let message = format!(
                "this is not the pinned cluster: its {NAMESPACE} has the UID {uid:?}, not \
                 {pinned:?}"
            );
            return Err(Error::new(ErrorKind::Halted, message));
        }
        Ok(uid)
    }

    /// Returns [`Halted`](ErrorKind::Halted) if the user has pinned another cluster.
    pub(super) async fn check_pin(&self) -> Result<()> {
        if self.is_pinned() {
            self.uid().await?;
        }
        Ok(())
    }

    /// The keys that sign this cluster's service account tokens.
    pub(crate) async fn signing_keys(&self) -> Result<Arc<KeySet>> {
        let read = async {
            let keys = self.namespaces.get_path(KEYS_PATH.into()).await;
            // The client's own message would speak of namespaces.
            keys.map(Arc::new).map_err(|error| {
                let message = format!("cannot get {KEYS_PATH} ({})", error.kind().as_str());
                Error::new(error.kind(), message)
            })
        };
        self.keys.get((), Error::is_fatal, read).await
    }

    /// `None` if this cluster has no such service account.
    pub(crate) async fn service_account_uid(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<String>> {
        let accounts = self.namespaces.sibling(Endpoint::of::<ServiceAccount>(&()));
        let read = read_uid(&accounts, Some(namespace), name);
        let key = (namespace.to_owned(), name.to_owned());
        self.accounts.get(key, Error::is_fatal, read).await
    }
}

async fn read_uid(
    api: &ResourceClient,
    namespace: Option<&str>,
    name: &str,
) -> Result<Option<String>> {
    let found = api.get::<WithUid>(namespace, name, Shape::Metadata).await?;
    Ok(found.map(|it| it.metadata.uid))
}

/// The results of the reads of the last few seconds. Concurrent callers share one read.
struct RecentReads<K, T>(Mutex<HashMap<K, (Instant, Result<T>)>>);

impl<K: Eq + Hash, T: Clone> RecentReads<K, T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    /// Runs `read` unless there is a recent result. An error is remembered as a result only if
    /// `will_repeat` returns true for it.
    async fn get(
        &self,
        key: K,
        will_repeat: fn(&Error) -> bool,
        read: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut answers = self.0.lock().await;
        answers.retain(|_, (at, _)| at.elapsed() <= VALID_FOR);
        if let Some((_, answer)) = answers.get(&key) {
            return answer.clone();
        }
        let answer = read.await;
        if answer.as_ref().err().is_none_or(will_repeat) {
            answers.insert(key, (Instant::now(), answer.clone()));
        }
        answer
    }
}
