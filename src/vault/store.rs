//! The [`TokenStore`] over Vault's token API.
//!
//! Vault lists only accessors, so a list takes these steps:
//!
//! 1. Check the configuration of each mount, unless a token of that mount is known to name a pod
//!    (`mount.rs`).
//! 2. List every accessor, and forget those that have gone (`accessors.rs`).
//! 3. If any accessor is new, wait. Vault lists an accessor before the login has stored the token's
//!    lease, and Vault revokes a token if a lookup finds it with no lease.
//! 4. Look up each new accessor, and remember the answer at once, so that a list which is cancelled
//!    loses no work.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures::{StreamExt, stream};
use tokio::sync::Mutex;

use super::{
    Vault,
    accessors::TokenLookup,
    mount::{self, Mount},
};
use crate::{
    Error, ErrorKind, Result,
    pods::PodRef,
    tokens::{Issuer, Token, TokenStore, uuid::with_uid_if_uuid},
};

/// How many lookups are in flight at once.
const CONCURRENCY: usize = 16;

/// If more lookups than this get a 500, Vault itself is failing, and not just single tokens.
const MAX_DAMAGED: usize = 8;

/// The tokens that some `jwt` auth mounts issued. Made by [`Vault::tokens`].
///
/// Each accessor is looked up once, and remembered for as long as Vault lists it. Clones share that
/// memory. `list` returns an [`Invalid`](crate::ErrorKind::Invalid) error if a mount does not exist
/// or is of another type, or if Vault has more than 1,000,000 tokens.
#[derive(Clone)]
pub struct VaultTokens {
    vault: Vault,
    mounts: Vec<(Mount, Arc<Issuer>)>,
    /// What to add to the message of a `Forbidden` error.
    advice: Arc<str>,
    metadata: MetadataNames,
    lookup_delay: Duration,
    /// A list holds this lock from start to end, so concurrent lists do not repeat a lookup.
    memory: Arc<Mutex<LookupCache>>,
}

#[derive(Clone, Debug)]
struct MetadataNames {
    namespace: String,
    pod_name: String,
    pod_uid: String,
}

#[derive(Default)]
struct LookupCache {
    accessors: HashMap<Box<str>, AccessorState>,
    has_warned: bool,
    /// The number of failed checks in a row, by the mount's index. A mount has an entry only once
    /// it has passed a check.
    failures: HashMap<usize, usize>,
}

/// What a lookup has shown of an accessor.
enum AccessorState {
    /// The mount with this index issued the token.
    Ours {
        mount: usize,
        pod: Option<Box<PodRef>>,
    },
    /// Something else issued the token, or it has gone.
    NotOurs,
    /// Vault has failed to read the token, so the next list tries again.
    Damaged,
}

impl VaultTokens {
    pub(super) fn new(vault: &Vault, mounts: impl Iterator<Item = String>) -> Self {
        // `vault auth list` ends each name with a slash.
        let names: BTreeSet<String> = mounts.map(|it| it.trim_matches('/').to_owned()).collect();
        let advice = mount::advice(&names);
        let mounts = names.into_iter().map(|name| {
            let mount = Mount::new(vault, name, advice.clone());
            let issuer = mount.issuer();
            (mount, issuer)
        });
        Self {
            vault: vault.clone(),
            mounts: mounts.collect(),
            advice,
            metadata: MetadataNames {
                namespace: "namespace".into(),
                pod_name: "pod_name".into(),
                pod_uid: "pod_uid".into(),
            },
            lookup_delay: Duration::from_secs(1),
            memory: Arc::default(),
        }
    }

    /// The names that the roles' `claim_mappings` give to the pod's namespace, name and UID. The
    /// defaults are `namespace`, `pod_name` and `pod_uid`.
    #[must_use]
    pub fn metadata_names(
        mut self,
        namespace: impl Into<String>,
        pod_name: impl Into<String>,
        pod_uid: impl Into<String>,
    ) -> Self {
        self.metadata = MetadataNames {
            namespace: namespace.into(),
            pod_name: pod_name.into(),
            pod_uid: pod_uid.into(),
        };
        self.memory = Arc::default();
        self
    }

    /// How long a list waits before it looks up new accessors: 1 s by default. Vault revokes a token
    /// that is looked up before its login has finished, so this must be longer than a few writes to
    /// Vault's storage take.
    #[must_use]
    pub fn lookup_delay(mut self, delay: Duration) -> Self {
        self.lookup_delay = delay;
        self
    }

    /// Checks that each mount exists and is a `jwt` mount. Disabling a mount revokes its tokens, so
    /// a mount that has a token which names a pod needs no request.
    ///
    /// If one of several mounts is disabled after it has worked, one list fails. Later lists skip
    /// that mount with a warning, so that the other mounts are still swept.
    async fn check_mounts(&self, memory: &mut LookupCache) -> Result<()> {
        if self.mounts.is_empty() {
            return Err(Error::invalid("invalid auth mounts: none was given"));
        }
        for (index, (mount, _)) in self.mounts.iter().enumerate() {
            let names_a_pod = |it: &AccessorState| matches!(it, AccessorState::Ours { mount, pod: Some(_) } if *mount == index);
            let checked = if memory.accessors.values().any(names_a_pod) {
                Ok(())
            } else {
                mount.read().await.map(drop)
            };
            match (checked, memory.failures.get_mut(&index)) {
                (Ok(()), _) => drop(memory.failures.insert(index, 0)),
                (Err(error), Some(failures))
                    if error.kind() == ErrorKind::Invalid && self.mounts.len() > 1 =>
                {
                    *failures += 1;
                    if *failures == 1 {
                        return Err(error);
                    }
                    tracing::warn!("{error}");
                }
                (Err(error), _) => return Err(error),
            }
        }
        Ok(())
    }

    /// Looks up `accessors`, and remembers the results. If Vault cannot read a token, one list
    /// fails. Later lists skip that token with a warning, so that it does not keep the reaper from
    /// all the other tokens.
    async fn look_up_all(&self, accessors: Vec<&str>, memory: &mut LookupCache) -> Result<()> {
        let mut accessors = accessors.into_iter();
        let mut in_flight = stream::FuturesUnordered::new();
        let mut result = Ok(());
        let mut damaged = 0;
        loop {
            for accessor in accessors.by_ref().take(CONCURRENCY - in_flight.len()) {
                in_flight.push(async move { (accessor, self.vault.look_up(accessor).await) });
            }
            let Some((accessor, answer)) = in_flight.next().await else {
                return result;
            };
            let known = match answer {
                Ok(info) => info.map_or(AccessorState::NotOurs, |info| self.identify(&info)),
                Err(failure) if failure.code() == Some(500) && damaged < MAX_DAMAGED => {
                    damaged += 1;
                    if memory.accessors.contains_key(accessor) {
                        tracing::warn!("{}", failure.error);
                    } else {
                        result = Err(failure.error);
                    }
                    AccessorState::Damaged
                }
                Err(failure) => return Err(failure.if_forbidden(&self.advice)),
            };
            if let AccessorState::Ours { mount, pod: None } = known
                && !std::mem::replace(&mut memory.has_warned, true)
            {
                tracing::warn!(
                    mount = self.mounts[mount].0.name,
                    accessor,
                    expected = ?self.metadata,
                    "a token's metadata names no pod, so it is kept; check the role's claim_mappings"
                );
            }
            memory.accessors.insert(accessor.into(), known);
        }
    }

    fn identify(&self, info: &TokenLookup) -> AccessorState {
        let mut mounts = self.mounts.iter();
        let Some(mount) = mounts.position(|(mount, _)| mount.has_issued(&info.path)) else {
            return AccessorState::NotOurs;
        };
        let value = |name| {
            info.meta
                .as_ref()
                .and_then(|meta| meta.get(name))
                .map_or("", String::as_str)
        };
        let names = &self.metadata;
        let pod = PodRef::new(value(&names.namespace), value(&names.pod_name)).ok();
        let pod = pod.map(|pod| Box::new(with_uid_if_uuid(pod, value(&names.pod_uid))));
        AccessorState::Ours { mount, pod }
    }
}

#[async_trait]
impl TokenStore for VaultTokens {
    async fn list(&self) -> Result<Vec<Token>> {
        let mut memory = self.memory.lock().await;
        self.check_mounts(&mut memory).await?;
        let answer = self.vault.list_accessors().await;
        let answer = answer.map_err(|failure| failure.if_forbidden(&self.advice))?;
        let accessors = answer.decode(&self.vault)?;
        let listed: HashSet<&str> = accessors.iter().map(AsRef::as_ref).collect();
        memory
            .accessors
            .retain(|accessor, _| listed.contains(&**accessor));
        memory.accessors.shrink_to(2 * listed.len());

        let is_unread = |it: &&str| {
            matches!(
                memory.accessors.get(*it),
                None | Some(AccessorState::Damaged)
            )
        };
        let unread: Vec<&str> = listed.into_iter().filter(is_unread).collect();
        if unread.iter().any(|it| !memory.accessors.contains_key(*it)) {
            tokio::time::sleep(self.lookup_delay).await;
        }
        self.look_up_all(unread, &mut memory).await?;

        let tokens = memory.accessors.iter().filter_map(|(accessor, known)| {
            let AccessorState::Ours { mount, pod } = known else {
                return None;
            };
            let token = Token::new(&**accessor, pod.as_deref().cloned());
            Some(token.issued_by(&self.mounts[*mount].1))
        });
        Ok(tokens.collect())
    }

    async fn revoke(&self, token: &Token) -> Result<()> {
        let revoked = self.vault.revoke(token.id()).await;
        revoked.map_err(|failure| failure.if_forbidden(&self.advice))
    }
}

impl fmt::Debug for VaultTokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mounts: Vec<&String> = self.mounts.iter().map(|(mount, _)| &mount.name).collect();
        f.debug_struct("VaultTokens")
            .field("vault", &self.vault)
            .field("auth_mounts", &mounts)
            .field("metadata", &self.metadata)
            .finish_non_exhaustive()
    }
}
