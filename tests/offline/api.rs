//! What the public API promises to the compiler. A test here fails by not compiling.

use std::{fmt::Debug, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use kube::{Client, runtime::reflector::ObjectRef};
use kube_steady::{
    cache::*, consul::*, gate::*, leadership::*, pods::*, probes::*, projection::*, propagation::*,
    testing::*, tokens::*, write::*, *,
};

type Reaper = TokenReaper<Box<dyn TokenStore>, Arc<dyn PodInventory>>;
type Projecting = Projector<Secret, Box<dyn KeyUsage>>;
type Propagating = Propagator<Secret, Arc<dyn Rule<Secret>>>;

macro_rules! shareable {
    ($($type:ty),*) => {
        const _: fn() = || {
            fn check<T: Send + Sync + Debug + 'static>() {}
            $(check::<$type>();)*
        };
    };
}

shareable!(
    Error,
    Report,
    Access,
    Manifest,
    Readiness,
    Gates,
    Token,
    PodRef,
    Reaper,
    Projecting,
    Propagating,
    Desired<Secret>
);
shareable!(
    Cache<Secret>,
    CacheBuilder<Secret>,
    Change<Secret>,
    Readable<Secret>,
    Pods,
    Workloads,
    Leadership,
    Probes,
    Listener
);
shareable!(
    Writer<Secret>,
    Observed<Secret>,
    Outcome<Secret>,
    StatusWriter<Secret>,
    StatusUpdate,
    Finalizer<Secret>
);
shareable!(
    Consul,
    Login,
    ConsulTokens,
    vault::VaultTokens,
    Owners<Secret>,
    AclToken,
    ControlPlane,
    Account,
    Faults,
    Injection,
    MemoryCache<Secret>,
    Counterexample
);

/// Inside a spawned task, as a `Controller` runs them: some futures are `Send` alone, and not there.
macro_rules! spawnable {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $body:block)*) => {$(
        #[allow(dead_code, unused_must_use, clippy::unnecessary_operation)]
        fn $name($($arg: $type),*) {
            tokio::spawn(async move $body);
        }
    )*};
}

spawnable! {
    fn reaps(it: Reaper) { (it.sweep().await, it.reconcile("", "").await, it.reconcile_namespace("").await); }
    fn projects(it: Projecting) { it.reconcile(Secret::default()).await; }
    fn propagates(it: Propagating) { (it.sweep().await, it.reconcile("", "").await, it.reconcile_namespace("").await); }
    fn reads(it: Cache<Secret>) { (it.ready(Duration::MAX).await, it.get_live(&ObjectRef::new("")).await); }
    fn lists(it: Cache<Secret>) { (it.list_live().await, it.list_live_in("").await); }
    fn creates(it: Writer<Secret>) { (it.observe(&ObjectRef::new("")).await, it.create(&Secret::default()).await, it.apply(None, &Secret::default()).await); }
    fn updates(it: Writer<Secret>, a: Observed<Secret>, b: Observed<Secret>, c: Observed<Secret>) { (it.update(a, |_| {}).await, it.patch(b, ().into()).await, it.delete(c).await); }
    fn deletes(it: Writer<Secret>, seen: Observed<Secret>, cache: Cache<Secret>) { it.delete_if(seen, async |secret| Ok(cache.get_live(&ObjectRef::from_obj(secret)).await?.is_none())).await; }
    fn looks(it: Writer<Secret>, seen: Observed<Secret>, cache: Cache<Secret>) { it.delete_with_last_look(seen, move |secret| { let cache = cache.clone(); async move { Ok(cache.get_live(&ObjectRef::from_obj(&*secret)).await?.is_none()) } }).await; }
    fn records(it: StatusWriter<Secret>, secret: Arc<Secret>, outcome: anyhow::Result<Report>) { (it.record(&secret, "", &outcome).await, it.set(&secret, StatusUpdate::new()).await); }
    fn finalizes(it: Finalizer<Secret>, secret: Arc<Secret>, cache: Cache<Secret>) { it.reconcile(&secret, async |_| cache.list_live().await.map(|_| Report::default()), async |secret| cache.get_live(&ObjectRef::from_obj(&secret)).await.map(|_| Cleanup::Done)).await; }
    fn checks(it: Client) { preflight(&it, []).await; }
    fn leads(it: Leadership) { (guarded(&it, async {}).await, it.release().await); }
    fn logs_in(it: Consul) { (it.login(Login::new("", "")).await, it.wait_for_token("", Duration::MAX).await, it.logout("").await); }
    fn starts(it: ControlPlane) { (ControlPlane::shared().await, it.restart().await, it.namespace().await); }
    fn applies(it: ControlPlane) { it.apply("").await; }
    fn opens(it: ControlPlane) { it.account([]).await; }
    fn grants(it: Account) { (it.grant([]).await, it.revoke().await); }
}
