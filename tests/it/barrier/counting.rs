//! An operator that counts pods in a cache, and creates those that are missing.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures::stream;
use kube::{Client, runtime::Controller};
use kube_steady::{gate::Readiness, testing::MemoryGate};
use support::{cluster::pod_spec, eventually};
use tokio::task::JoinSet;

use super::*;

const WANTED: usize = 3;

struct Counter {
    cluster: Cluster<'static>,
    pods: Cache<Pod>,
    /// How many reconciles have found nothing missing.
    converged: AtomicUsize,
}

impl Counter {
    fn new(cluster: &Cluster<'static>, client: Client) -> Arc<Self> {
        Arc::new(Self {
            pods: Cache::builder(client.clone())
                .namespaces([&cluster.ns])
                .start(),
            cluster: Cluster {
                client,
                ..cluster.clone()
            },
            converged: AtomicUsize::new(0),
        })
    }

    /// It never deletes, so the pods that exist are all that were ever made.
    async fn reconcile<T>(_: T, this: Arc<Self>) -> anyhow::Result<Action> {
        let present = this.pods.list()?.len();
        let pod = json!({"metadata": {"generateName": "w-"}, "spec": pod_spec(json!({}))});
        let pod: Pod = serde_json::from_value(pod)?;
        for _ in present..WANTED {
            this.cluster.api().create(&Default::default(), &pod).await?;
        }
        this.converged
            .fetch_add(usize::from(present >= WANTED), SeqCst);
        Ok(Action::requeue(Duration::from_millis(20)))
    }

    /// It runs until the set is dropped.
    fn drive(self: &Arc<Self>, gate: MemoryGate) -> JoinSet<usize> {
        let driver = Driver::for_keys(stream::iter([()]))
            .watches(&self.pods, |_| [()])
            .gate(gate);
        JoinSet::from_iter([driver.drive(Self::reconcile, self.clone()).count()])
    }

    /// The pods that were made until it converged, or overshot.
    async fn made(&self, admin: &Cluster<'_>) -> usize {
        eventually("it converges or overshoots", async || {
            self.converged.load(SeqCst) > 0 || admin.list::<Pod>().await.len() > WANTED
        })
        .await;
        admin.list::<Pod>().await.len()
    }
}

/// The watches deliver nothing, so only the barrier's lists can bring a cache up to date.
async fn stale(has_barrier: bool) -> (Cluster<'static>, Faults, Injection, Client) {
    let cluster = Cluster::shared().await;
    let (faults, mut client) = cluster.faulty();
    let hold = faults.inject(Fault::HoldEvents, |it| it.is("watch", "pods"));
    if has_barrier {
        client = Barrier::new(client)
            .timeout(Duration::from_secs(1))
            .client();
    }
    (cluster, faults, hold, client)
}

#[track_caller]
fn assert_exact_only_with(has_barrier: bool, made: usize) {
    assert_eq!(
        made == WANTED,
        has_barrier,
        "{made} pods; barrier: {has_barrier}"
    );
}

#[tokio::test]
async fn it_makes_exactly_as_many_as_wanted_with_the_watch_held_or_a_reply_lost() {
    for (has_barrier, loses_reply) in [(true, false), (false, false), (true, true), (false, true)] {
        let (cluster, faults, _hold, client) = stale(has_barrier).await;
        let _lost = faults.inject_once(Fault::LoseReply, move |it| loses_reply && it.is_write());
        let counter = Counter::new(&cluster, client);
        let _running = counter.drive(MemoryGate::default());
        assert_exact_only_with(has_barrier, counter.made(&cluster).await);
    }
}

#[tokio::test]
async fn it_makes_exactly_as_many_as_wanted_with_a_crash_after_each_create() {
    for has_barrier in [true, false] {
        let cluster = Cluster::shared().await;
        let start = || {
            let (faults, mut client) = cluster.faulty();
            let hold = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
            if has_barrier {
                client = Barrier::new(client)
                    .timeout(Duration::from_secs(1))
                    .client();
            }
            (faults, hold, Counter::new(&cluster, client))
        };
        for made in 1..WANTED {
            let (faults, _hold, counter) = start();
            let _no_reply = faults.inject(Fault::HoldEvents, |it| it.is_write());
            let _crashes = counter.drive(MemoryGate::default());
            eventually("a pod is made", async || {
                cluster.list::<Pod>().await.len() == made
            })
            .await;
        }
        let (_faults, _hold, counter) = start();
        let _running = counter.drive(MemoryGate::default());
        assert_exact_only_with(has_barrier, counter.made(&cluster).await);
    }
}

#[tokio::test]
async fn a_new_leader_sees_what_the_last_one_made() {
    for has_barrier in [true, false] {
        let (cluster, _faults, _hold, client) = stale(has_barrier).await;
        let (standby, term) = (
            Counter::new(&cluster, client),
            MemoryGate::new(Readiness::standby()),
        );
        standby.pods.ready(LONG).await.unwrap();
        let _waiting = standby.drive(term.clone());

        let leader = Counter::new(&cluster, Barrier::new(cluster.client.clone()).client());
        let leading = leader.drive(MemoryGate::default());
        assert_eq!(leader.made(&cluster).await, WANTED);
        drop(leading);
        term.set_readiness(Readiness::ready().in_term(1));
        // A cache of a plain client has a barrier of its own, which lists again too.
        assert_eq!(standby.made(&cluster).await, WANTED);
    }
}

#[tokio::test]
async fn one_call_gives_a_stock_controller_the_same_even_as_a_new_leader() {
    let (cluster, _faults, _hold, client) = stale(false).await;
    let term = MemoryGate::new(Readiness::standby());
    let barrier = Barrier::new(client)
        .timeout(Duration::from_secs(1))
        .gate(term.clone());
    let counter = Counter::new(&cluster, barrier.client());
    counter.pods.ready(LONG).await.unwrap();
    assert_eq!(
        barrier.caught_up().await.unwrap_err().kind(),
        ErrorKind::NotLeader
    );
    cluster.pod("by-the-last-leader").await;
    cluster.config_map("parent", json!({})).await;
    term.set_readiness(Readiness::ready().in_term(1));

    let reconcile = move |parent, counter| {
        let barrier = barrier.clone();
        async move {
            barrier.caught_up().await?;
            Ok::<_, Error>(Counter::reconcile(parent, counter).await.unwrap())
        }
    };
    let controller = Controller::new(cluster.api::<ConfigMap>(), Default::default()).run(
        reconcile,
        |_, error, _| error.action(),
        counter.clone(),
    );
    let _running = JoinSet::from_iter([controller.count()]);
    assert_eq!(counter.made(&cluster).await, WANTED);
}
