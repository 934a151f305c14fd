//! In-memory doubles, for unit tests. Clones of one share its state.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;

use super::random_name;
use crate::{
    Cache, Error, ReadinessGate, Result,
    cache::{CacheBuilder, Object},
    gate::{Readiness, delegate_gate, next_change},
    internal::json::cursor::Meta,
    pods::{Owner, PodInventory, PodRef, Presence, Sighting},
    tokens::{Token, TokenStore},
};

/// A [`ReadinessGate`] that says what it is told to.
#[derive(Clone, Debug)]
pub struct MemoryGate(watch::Sender<Readiness>);

impl MemoryGate {
    /// A gate in this state.
    pub fn new(readiness: Readiness) -> Self {
        Self(watch::Sender::new(readiness))
    }

    /// Changes the state.
    pub fn set_readiness(&self, readiness: Readiness) {
        self.0.send_replace(readiness);
    }
}

/// Ready.
impl Default for MemoryGate {
    fn default() -> Self {
        Self::new(Readiness::ready())
    }
}

impl ReadinessGate for MemoryGate {
    fn readiness(&self) -> Readiness {
        self.0.borrow().clone()
    }

    fn readiness_changed(&self) -> BoxFuture<'static, ()> {
        next_change(&self.0)
    }
}

/// The truth, a view of it that may lag, and a failure to answer with.
#[derive(Debug, Default)]
struct Lagging<T> {
    truth: T,
    frozen: Option<T>,
    failure: Option<Error>,
}

impl<T: Clone> Lagging<T> {
    fn set_lagging(&mut self, lagging: bool) {
        if !lagging {
            self.frozen = None;
        } else if self.frozen.is_none() {
            self.frozen = Some(self.truth.clone());
        }
    }

    fn view(&self) -> &T {
        self.frozen.as_ref().unwrap_or(&self.truth)
    }

    /// Fails if the test has set a failure.
    fn check(&self) -> Result<()> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Debug, Default)]
struct Cluster {
    pods: BTreeMap<(String, String), PodRef>,
    departed: BTreeSet<PodRef>,
}

fn key(pod: &PodRef) -> (String, String) {
    (pod.namespace().to_owned(), pod.name().to_owned())
}

/// A [`PodInventory`] of every namespace, with no server. It starts ready and empty.
///
/// ```
/// use std::time::Duration;
/// use kube_steady::{testing::{MemoryPods, MemoryTokens}, tokens::TokenReaper};
///
/// # #[tokio::main] async fn main() -> kube_steady::Result<()> {
/// let pods = MemoryPods::default();
/// let tokens = MemoryTokens::default();
/// pods.set_lagging(true); // the cache will not see the pod
/// let token = tokens.issue(Some(pods.create("shop", "web-0")?));
///
/// let reaper = TokenReaper::new(tokens.clone(), pods).grace(Duration::ZERO);
/// assert_eq!(reaper.sweep().await?.changed(), 0);
/// assert!(tokens.contains(&token));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct MemoryPods {
    cluster: Arc<Mutex<Lagging<Cluster>>>,
    gate: MemoryGate,
}

impl MemoryPods {
    /// Starts a pod with a new UID, in place of any pod of that name.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for an impossible name.
    pub fn create(&self, namespace: &str, name: &str) -> Result<PodRef> {
        let pod = PodRef::new(namespace, name)?.with_uid(random_name("uid"));
        self.delete(&pod);
        self.cluster
            .lock()
            .truth
            .pods
            .insert(key(&pod), pod.clone());
        Ok(pod)
    }

    /// Deletes the pod of this name.
    pub fn delete(&self, pod: &PodRef) {
        let truth = &mut self.cluster.lock().truth;
        if let Some(pod) = truth.pods.remove(&key(pod)) {
            // A caller may ask about the pod with its UID or without.
            truth.departed.insert(pod.clone().with_uid(""));
            truth.departed.insert(pod);
        }
    }

    /// Freezes the cached view, or lets it catch up. Live reads never lag.
    pub fn set_lagging(&self, lagging: bool) {
        self.cluster.lock().set_lagging(lagging);
    }

    /// Makes live reads fail with this error, or work again.
    pub fn set_failure(&self, failure: Option<Error>) {
        self.cluster.lock().failure = failure;
    }

    /// Sets what the gate says.
    pub fn set_readiness(&self, readiness: Readiness) {
        self.gate.set_readiness(readiness);
    }
}

impl ReadinessGate for MemoryPods {
    delegate_gate!(self => self.gate);
}

#[async_trait]
impl PodInventory for MemoryPods {
    async fn lookup(&self, pod: &PodRef) -> Result<Presence> {
        let cluster = self.cluster.lock();
        cluster.check()?;
        let found = cluster.truth.pods.get(&key(pod)).cloned();
        Ok(found.map_or(Presence::Absent, Presence::Present))
    }

    async fn list(&self, namespace: &str) -> Result<Vec<PodRef>> {
        let cluster = self.cluster.lock();
        cluster.check()?;
        let pods = cluster.truth.pods.values();
        Ok(pods
            .filter(|pod| pod.namespace() == namespace)
            .cloned()
            .collect())
    }

    fn cached(&self, pod: &PodRef) -> Sighting {
        let cluster = self.cluster.lock();
        match cluster.view().pods.get(&key(pod)) {
            Some(found) if pod.accepts(found.uid()) => Sighting::Present,
            _ if cluster.view().departed.contains(pod) => Sighting::Departed,
            _ => Sighting::Unknown,
        }
    }
}

/// A [`TokenStore`] with no server. For delays, and faults in single calls, wrap it in
/// [`Faults::store`](super::Faults::store).
#[derive(Clone, Debug, Default)]
pub struct MemoryTokens(Arc<Mutex<Lagging<BTreeMap<String, Token>>>>);

impl MemoryTokens {
    /// Issues a token to `pod`.
    pub fn issue(&self, pod: Option<PodRef>) -> Token {
        self.insert(|id| Token::new(id, pod))
    }

    /// Issues a token to an object of any kind.
    pub fn issue_for(&self, owner: Owner) -> Token {
        self.insert(|id| Token::owned_by(id, Some(owner)))
    }

    fn insert(&self, with_id: impl FnOnce(String) -> Token) -> Token {
        // Tokens are numbered, so that every run lists them in the order of issue.
        static ISSUED: AtomicU64 = AtomicU64::new(0);
        let number = ISSUED.fetch_add(1, Relaxed);
        let token = with_id(format!("token-{number:012}"));
        self.0
            .lock()
            .truth
            .insert(token.id().to_owned(), token.clone());
        token
    }

    /// Whether `token` is still valid.
    pub fn contains(&self, token: &Token) -> bool {
        self.0.lock().truth.contains_key(token.id())
    }

    /// Freezes what `list` answers, or lets it catch up.
    pub fn set_lagging(&self, lagging: bool) {
        self.0.lock().set_lagging(lagging);
    }

    /// Makes every call fail with this error, or work again.
    pub fn set_failure(&self, failure: Option<Error>) {
        self.0.lock().failure = failure;
    }
}

#[async_trait]
impl TokenStore for MemoryTokens {
    async fn list(&self) -> Result<Vec<Token>> {
        let tokens = self.0.lock();
        tokens.check()?;
        Ok(tokens.view().values().cloned().collect())
    }

    async fn revoke(&self, token: &Token) -> Result<()> {
        let mut tokens = self.0.lock();
        tokens.check()?;
        tokens.truth.remove(token.id());
        Ok(())
    }
}

/// Feeds a real [`Cache`] by hand, with no server and no runtime. It starts ready and empty.
/// Indexes, transforms and the scope work as usual; selectors are the server's job, and are
/// ignored.
///
/// ```
/// use k8s_openapi::api::core::v1::ConfigMap;
/// use kube::runtime::reflector::ObjectRef;
/// use kube_steady::{Error, ErrorKind, gate::Readiness, testing::MemoryCache};
///
/// let server = MemoryCache::<ConfigMap>::new(|builder| builder.namespaces(["shop"]));
/// let cache = server.cache();
/// let reference = ObjectRef::new("settings").within("shop");
/// assert!(cache.get(&reference)?.is_none());
///
/// server.set_readiness(Readiness::failed(Error::new(ErrorKind::Forbidden, "no")));
/// assert!(cache.get(&reference).is_err());
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct MemoryCache<K: Object> {
    cache: Cache<K>,
    /// The events that wait while it lags.
    held: Arc<Mutex<Option<Vec<Event>>>>,
}

struct Event {
    json: String,
    deleted: bool,
}

impl<K: Object + Serialize> MemoryCache<K> {
    /// A cache that `configure` sets up.
    pub fn new(configure: impl FnOnce(CacheBuilder<K>) -> CacheBuilder<K>) -> Self
    where
        K::DynamicType: Default,
    {
        Self::new_with(K::DynamicType::default(), configure)
    }

    /// As [`new`](Self::new), for a kind that is known only at run time.
    pub fn new_with(
        dyntype: K::DynamicType,
        configure: impl FnOnce(CacheBuilder<K>) -> CacheBuilder<K>,
    ) -> Self {
        let memory = Self {
            cache: configure(CacheBuilder::new(None, dyntype)).start(),
            held: Arc::default(),
        };
        memory.set_readiness(Readiness::ready());
        memory
    }

    /// The cache, for the code under test.
    pub fn cache(&self) -> Cache<K> {
        self.cache.clone()
    }

    /// Adds or replaces an object.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if it has no name.
    pub fn insert(&self, object: &K) -> Result<()> {
        self.send_event(object, false)
    }

    /// Deletes the object of this name.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if it has no name.
    pub fn delete(&self, object: &K) -> Result<()> {
        self.send_event(object, true)
    }

    /// Holds back changes, or lets the cache catch up.
    pub fn set_lagging(&self, lagging: bool) {
        let mut held = self.held.lock();
        if lagging {
            held.get_or_insert_default();
            return;
        }
        for event in held.take().unwrap_or_default() {
            self.deliver(&event.json, event.deleted);
        }
    }

    /// Sets the state of every namespace, and so whether reads are answered.
    pub fn set_readiness(&self, readiness: Readiness) {
        self.cache.informer().inject_readiness(&readiness);
    }

    fn send_event(&self, object: &K, deleted: bool) -> Result<()> {
        crate::internal::names::segment(object.meta().name.as_deref().unwrap_or_default())?;
        let json = serde_json::to_string(object)
            .map_err(|error| Error::invalid("invalid object").with_source(error))?;
        match &mut *self.held.lock() {
            Some(held) => held.push(Event { json, deleted }),
            None => self.deliver(&json, deleted),
        }
        Ok(())
    }

    fn deliver(&self, json: &str, deleted: bool) {
        if let Ok(metadata) = Meta::parse(json.as_bytes()) {
            // A test need not bump the resource version for its edit to count.
            self.cache.informer().inject(
                &Meta {
                    resource_version: "".into(),
                    ..metadata
                },
                json.as_bytes(),
                deleted,
            );
        }
    }
}

impl<K: Object> fmt::Debug for MemoryCache<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryCache").field(&self.cache).finish()
    }
}
