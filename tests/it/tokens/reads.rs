//! Which live reads a pass makes, and in which order.

use kube_steady::{
    Error, ErrorKind, Reason, Result, async_trait,
    gate::Readiness,
    pods::{PodRef, Presence, Sighting},
    testing::{MemoryPods, MemoryTokens},
};
use parking_lot::Mutex;

use super::*;

/// An inventory that records its reads. It has no right to `denied`, and only a read shows that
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
    strangers(&tokens, "ns", 5);
    pods.pods.create("ns", "p3").unwrap();
    let reaper = eager(&tokens, &pods);
    let report = reaper.sweep().await.unwrap();
    assert_eq!((report.changed(), report.count(Reason::Current)), (4, 1));
    assert_eq!(pods.take(), ["ns/p0", "ns/*"]);
    assert!(format!("{reaper:?}").contains("grace: 0ns"));
}

#[tokio::test(start_paused = true)]
async fn a_namespace_that_turns_out_to_be_out_of_scope_is_not_listed_as_empty() {
    let pods = Recorded::default();
    let tokens = MemoryTokens::default();
    strangers(&tokens, "far", 20);
    strangers(&tokens, "ns", 1);
    let report = eager(&tokens, &pods).sweep().await.unwrap();
    assert_eq!(
        (report.changed(), report.count(Reason::OutOfScope)),
        (1, 20)
    );
    assert_eq!(pods.take(), ["far/p0", "ns/p0"]);
}

#[tokio::test(start_paused = true)]
async fn the_check_for_the_wrong_cluster_reads_no_pod_twice_and_none_that_it_knows() {
    let pods = Recorded::default();
    let tokens = MemoryTokens::default();
    tokens.issue(pods.pods.create("known", "web").ok());
    strangers(&tokens, "denied", 30);
    strangers(&tokens, "ns", 1);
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

    strangers(&tokens, "ns", 1);
    assert_eq!(reaper.reconcile("ns", "p0").await.unwrap().changed(), 1);
    assert_eq!(pods.take(), ["ns/p0", "denied/p0"]);
}
