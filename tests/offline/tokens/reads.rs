//! Which live reads a pass makes, and in which order.

use kube_steady::{
    Error, ErrorKind, Reason, Result, async_trait,
    gate::Readiness,
    pods::{PodRef, Presence, Sighting},
    testing::{MemoryPods, MemoryTokens},
};
use parking_lot::Mutex;

use super::*;

/// An inventory that records its reads. It may not read `denied`, and only a read shows that
/// `far` is out of its scope.
#[derive(Default)]
struct Recorded {
    pods: MemoryPods,
    reads: Mutex<Vec<String>>,
}

impl Recorded {
    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.reads.lock())
    }
}

impl ReadinessGate for Recorded {
    fn readiness(&self) -> Readiness {
        Readiness::ready()
    }
}

#[async_trait]
impl PodInventory for Recorded {
    async fn lookup(&self, pod: &PodRef) -> Result<Presence> {
        self.reads.lock().push(pod.to_string());
        match pod.namespace() {
            "far" => Ok(Presence::OutOfScope),
            "denied" => Err(Error::new(ErrorKind::Forbidden, "on purpose")),
            _ => self.pods.lookup(pod).await,
        }
    }

    async fn list(&self, namespace: &str) -> Result<Vec<PodRef>> {
        self.reads.lock().push(format!("{namespace}/*"));
        self.pods.list(namespace).await
    }

    fn cached(&self, pod: &PodRef) -> Sighting {
        self.pods.cached(pod)
    }
}

#[tokio::test(start_paused = true)]
async fn many_candidates_cost_one_lookup_and_one_list() {
    let pods = Recorded::default();
    let tokens = MemoryTokens::default();
    pods.pods.set_lagging(true);
    unseen(&tokens, "ns", 5);
    tokens.issue(pods.pods.create("ns", "live").ok());
    let reaper = eager(&tokens, &pods);
    let report = reaper.sweep().await.unwrap();
    assert_eq!((report.changed(), report.count(Reason::Current)), (5, 1));
    assert_eq!(pods.take(), ["ns/p0", "ns/*"]);
    assert!(format!("{reaper:?}").contains("grace: 0ns"));
}

#[tokio::test(start_paused = true)]
async fn a_namespace_that_turns_out_to_be_out_of_scope_is_not_listed_as_empty() {
    let pods = Recorded::default();
    let tokens = MemoryTokens::default();
    unseen(&tokens, "far", 20);
    unseen(&tokens, "ns", 1);
    let report = eager(&tokens, &pods)
        .trust_cluster(true)
        .sweep()
        .await
        .unwrap();
    assert_eq!(
        (report.changed(), report.count(Reason::OutOfScope)),
        (1, 20)
    );
    assert_eq!(pods.take(), ["far/p0", "ns/p0"]);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_the_cache_has_proven_costs_no_further_read() {
    let pods = Recorded::default();
    let tokens = MemoryTokens::default();
    tokens.issue(pods.pods.create("known", "web").ok());
    unseen(&tokens, "denied", 30);
    unseen(&tokens, "ns", 1);
    let reaper = eager(&tokens, &pods);
    assert_eq!(
        reaper
            .sweep()
            .await
            .unwrap_err()
            .report()
            .unwrap()
            .changed(),
        1
    );
    assert_eq!(pods.take(), ["denied/p0", "ns/p0"]);

    unseen(&tokens, "ns", 1);
    assert_eq!(reaper.reconcile("ns", "p0").await.unwrap().changed(), 1);
    assert_eq!(pods.take(), ["ns/p0"]);
}
