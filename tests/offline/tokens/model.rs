//! The reaper against a model, over random interleavings. Things happen between any two calls.

use std::{collections::VecDeque, sync::Arc};

use kube_steady::{
    Error, ErrorKind, Result, async_trait,
    gate::Readiness,
    pods::{PodRef, Presence, Sighting},
    testing::{MemoryPods, MemoryTokens},
    tokens::Token,
};
use parking_lot::Mutex;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Start(u8),
    Delete(u8),
    /// By the latest pod of that name, even if it was deleted a moment ago; with or without a UID.
    Login(u8, bool),
    CacheLags(bool),
    ListLags(bool),
    PodsFail(bool),
    StoreFails(bool),
}

#[derive(Default)]
struct Model {
    pods: MemoryPods,
    tokens: MemoryTokens,
    script: Mutex<VecDeque<Step>>,
    /// Each pod ever started, and whether it still exists.
    lives: Mutex<Vec<(PodRef, bool)>>,
    /// Each token, and the index of the life that it was issued to.
    issued: Mutex<Vec<(Token, usize)>>,
}

fn place(n: u8) -> (String, String) {
    (format!("ns{}", n % 2), format!("pod{}", n / 2))
}

impl Model {
    async fn step(&self) {
        tokio::task::yield_now().await;
        let Some(step) = self.script.lock().pop_front() else {
            return;
        };
        let mut lives = self.lives.lock();
        let latest = |lives: &[(PodRef, bool)], n| {
            lives
                .iter()
                .rposition(|(pod, _)| (pod.namespace().into(), pod.name().into()) == place(n))
        };
        let failure = |fails: bool| fails.then(|| Error::new(ErrorKind::Unavailable, "on purpose"));
        match step {
            Step::Start(n) | Step::Delete(n) => {
                if let Some(at) = latest(&lives, n) {
                    self.pods.delete(&lives[at].0);
                    lives[at].1 = false;
                }
                if let Step::Start(_) = step {
                    lives.push((self.pods.create(&place(n).0, &place(n).1).unwrap(), true));
                }
            }
            Step::Login(n, with_uid) => {
                let Some(at) = latest(&lives, n) else { return };
                let pod = if with_uid {
                    lives[at].0.clone()
                } else {
                    lives[at].0.clone().with_uid("")
                };
                self.issued.lock().push((self.tokens.issue(Some(pod)), at));
            }
            Step::CacheLags(lags) => self.pods.set_lagging(lags),
            Step::ListLags(lags) => self.tokens.set_lagging(lags),
            Step::PodsFail(fails) => self.pods.set_failure(failure(fails)),
            Step::StoreFails(fails) => self.tokens.set_failure(failure(fails)),
        }
    }

    async fn interleaved<T>(&self, call: impl Future<Output = T>) -> T {
        self.step().await;
        let answer = call.await;
        self.step().await;
        answer
    }
}

impl ReadinessGate for Model {
    fn readiness(&self) -> Readiness {
        Readiness::ready()
    }
}

#[async_trait]
impl PodInventory for Model {
    async fn lookup(&self, pod: &PodRef) -> Result<Presence> {
        self.interleaved(self.pods.lookup(pod)).await
    }

    async fn list(&self, namespace: &str) -> Result<Vec<PodRef>> {
        self.interleaved(self.pods.list(namespace)).await
    }

    fn cached(&self, pod: &PodRef) -> Sighting {
        self.pods.cached(pod)
    }
}

#[async_trait]
impl TokenStore for Model {
    async fn list(&self) -> Result<Vec<Token>> {
        self.interleaved(self.tokens.list()).await
    }

    async fn revoke(&self, token: &Token) -> Result<()> {
        let life = self
            .issued
            .lock()
            .iter()
            .find(|(issued, _)| issued == token)
            .unwrap()
            .1;
        assert!(
            !self.lives.lock()[life].1,
            "revoked the token of a live pod: {token:?}"
        );
        self.interleaved(self.tokens.revoke(token)).await
    }
}

fn any_step() -> impl Strategy<Value = Step> {
    let pod = || 0..10u8;
    let rarely = || prop::bool::weighted(0.3);
    prop_oneof![
        4 => pod().prop_map(Step::Start),
        2 => pod().prop_map(Step::Delete),
        6 => (pod(), any::<bool>()).prop_map(|(n, with_uid)| Step::Login(n, with_uid)),
        2 => any::<bool>().prop_map(Step::CacheLags),
        1 => rarely().prop_map(Step::ListLags),
        1 => rarely().prop_map(Step::PodsFail),
        1 => rarely().prop_map(Step::StoreFails),
    ]
}

async fn play(script: Vec<Step>, grace: Duration, cap: usize) {
    let calm = [
        Step::CacheLags(false),
        Step::ListLags(false),
        Step::PodsFail(false),
        Step::StoreFails(false),
    ];
    let model = Arc::new(Model {
        script: Mutex::new(script.into_iter().chain(calm).collect()),
        ..Model::default()
    });
    // This pod's token proves that the store is this cluster's.
    model.tokens.issue(model.pods.create("other", "proof").ok());
    let reaper = TokenReaper::new(model.clone(), model.clone())
        .grace(grace)
        .max_revokes(cap);
    for round in 0u8.. {
        let (namespace, name) = place(round % 10);
        drop(tokio::join!(
            reaper.sweep(),
            reaper.reconcile(&namespace, &name),
            reaper.reconcile_namespace(&namespace)
        ));
        if model.script.lock().is_empty() {
            break;
        }
    }
    while let Some(due) = reaper.sweep().await.unwrap().requeue_after() {
        tokio::time::sleep(due).await;
    }
    let lives = model.lives.lock();
    for (token, life) in model.issued.lock().iter() {
        let has_its_name = |(pod, alive): &(PodRef, bool)| {
            *alive && Some(&pod.clone().with_uid("")) == token.pod()
        };
        // Without a UID, a token that outlived its pod until the name was used again may stay or go.
        let kept = model.tokens.contains(token);
        let alive = lives[*life].1;
        assert!(
            kept == alive || (kept && lives.iter().any(has_its_name)),
            "{token:?}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_live_pods_token_is_ever_revoked_and_every_orphan_goes(
        script in prop::collection::vec(any_step(), 0..150),
        grace in 0..2u64,
        cap in 1..6usize,
    ) {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(play(script, Duration::from_secs(grace), cap));
    }
}
