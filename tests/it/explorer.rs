//! Every reconciler under every fault, and the naive ones under the same.

mod app_operator;
mod controller;
mod harm;
mod inputs;
mod keys;
mod lag;
mod pool;
mod roles;
mod scenarios;
mod steps;
mod store;
mod tokens;

use std::{collections::BTreeMap, time::Duration};

use kube_steady::{
    async_trait,
    cache::Timeouts,
    testing::{Counterexample, Disruption, Explorer, Faults, Scenario},
};
use support::{Cluster, LONG, consul::Agent};

/// How long a request may take, and so what each hang costs.
const TIMEOUT: Duration = Duration::from_secs(3);

fn timeouts() -> Timeouts {
    Timeouts::default().request(TIMEOUT)
}

#[derive(Clone, Copy, PartialEq)]
enum By {
    Us,
    Hand,
}

/// Reconciles as an operator's loop would, until it is dropped.
async fn for_ever<T, F: Future<Output = kube_steady::Result<T>>>(pass: impl Fn() -> F) {
    loop {
        drop(pass().await);
        tokio::time::sleep(Duration::from_millis(400)).await;
    }
}

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// Finds a bug, and then finds it again from its id alone.
async fn counterexample<S: Scenario>(scenario: impl Fn() -> S) -> Counterexample {
    let found = Explorer::new(scenario()).run().await.unwrap_err();
    let id = found
        .id()
        .unwrap_or_else(|| panic!("it fails with no fault at all: {found}"));
    for part in ["request:", "fault:", &format!("KUBE_STEADY_REPLAY='{id}'")] {
        assert!(found.to_string().contains(part), "{found}");
    }
    let again = Explorer::new(scenario()).replay(&id).run().await;
    assert_eq!(again.unwrap_err().problem(), found.problem());
    found
}

#[tokio::test(flavor = "multi_thread")]
async fn all_three_reconcilers_pass_at_least_500_schedules() {
    /// A replayed schedule belongs to one scenario, and its request may never come in the others.
    async fn explore(scenario: impl Scenario) -> usize {
        match Explorer::new(scenario).patience(LONG).run().await {
            Err(found) if replaying() && found.id().is_none() => 0,
            explored => explored
                .inspect(|it| eprintln!("{it}"))
                .unwrap()
                .schedules(),
        }
    }
    fn replaying() -> bool {
        std::env::var_os("KUBE_STEADY_REPLAY").is_some()
    }
    let schedules = explore(tokens::Tokens(By::Us, Agent::shared().await)).await
        + explore(keys::Keys(By::Us)).await
        + explore(roles::Roles(By::Us)).await;
    assert!(
        schedules >= if replaying() { 1 } else { 500 },
        "only {schedules} schedules"
    );
}

#[tokio::test]
async fn it_finds_the_bug_in_each_naive_version() {
    let agent = Agent::shared().await;
    let found = counterexample(|| tokens::Tokens(By::Hand, agent)).await;
    assert_eq!(found.id().unwrap(), "StaleCache at list tokens #1");
    assert_eq!(found.problem(), "the token of a live pod was revoked");

    let found = counterexample(|| keys::Keys(By::Hand)).await;
    assert_eq!(
        found.id().unwrap(),
        "StaleCache at get configmaps config #1"
    );
    assert_eq!(
        found.problem(),
        "a running pod lost the key that it projects"
    );

    let found = counterexample(|| roles::Roles(By::Hand)).await;
    assert_eq!(found.id().unwrap(), "StaleCache at list roles #2");
    assert_eq!(found.problem(), "a copy whose source was back was deleted");
}

#[tokio::test]
async fn it_finds_the_bug_in_an_ordinary_controller() {
    let found = counterexample(|| controller::Leases).await;
    assert_eq!(found.problem(), "the Lease of a live pod was deleted");
}

#[tokio::test]
async fn it_reports_an_operator_that_never_recovers_and_a_scenario_that_tests_nothing() {
    /// Reads once, with no deadline.
    struct Reader {
        through_faults: bool,
        unwraps: bool,
    }
    #[async_trait]
    impl Scenario for Reader {
        type World = (Cluster<'static>, std::sync::OnceLock<()>);

        async fn arrange(&self) -> Self::World {
            (Cluster::shared().await, Default::default())
        }
        async fn run(&self, (cluster, done): &Self::World, faults: Faults) {
            let client = if self.through_faults {
                faults.client(cluster.client.clone())
            } else {
                cluster.client.clone()
            };
            let read = client.apiserver_version().await.map(|_| done.set(()));
            assert!(read.is_ok() || !self.unwraps, "on purpose");
        }
        async fn rival(&self, _: &Self::World) {}
        async fn converged(&self, (_, done): &Self::World) -> bool {
            done.get().is_some()
        }
        async fn check(&self, _: &Self::World) -> Result<(), String> {
            Ok(())
        }
    }
    let explorer = |through_faults| {
        Explorer::new(Reader {
            through_faults,
            unwraps: false,
        })
        .patience(Duration::from_secs(6))
    };
    explorer(true)
        .disruptions([Disruption::Crash, Disruption::ServerError])
        .run()
        .await
        .unwrap();
    let stuck = explorer(true)
        .disruptions([Disruption::Hang])
        .run()
        .await
        .unwrap_err();
    assert!(stuck.problem().contains("did not converge"), "{stuck}");
    assert_eq!(stuck.id().unwrap(), "Hang at get /version #1");

    let panicking = Explorer::new(Reader {
        through_faults: true,
        unwraps: true,
    });
    let panicked = panicking
        .disruptions([Disruption::ServerError])
        .run()
        .await
        .unwrap_err();
    assert_eq!(panicked.problem(), "it panicked: on purpose");
    assert_eq!(panicked.id().unwrap(), "ServerError at get /version #1");

    let idle = explorer(false).run().await.unwrap_err();
    assert!(idle.problem().contains("no fault was injected"), "{idle}");
    let unknown = explorer(true).replay("nonsense").run().await.unwrap_err();
    assert!(unknown.problem().contains("not the id"), "{unknown}");
}

#[tokio::test]
#[ignore = "it takes minutes"]
async fn each_counterexample_replays_50_times_of_50() {
    /// The problem that is found first, and how often its replays gave each problem.
    async fn tally<S: Scenario>(scenario: impl Fn() -> S) -> (String, BTreeMap<String, usize>) {
        let found = Explorer::new(scenario()).run().await.unwrap_err();
        let id = found.id().unwrap();
        let replay = async |_| match Explorer::new(scenario()).replay(&id).run().await {
            Ok(_) => "it passed".to_owned(),
            Err(again) => again.problem().to_owned(),
        };
        let mut tally = BTreeMap::new();
        for problem in support::each(0..50, replay).await {
            *tally.entry(problem).or_insert(0) += 1;
        }
        eprintln!("{id}: {tally:?}");
        (found.problem().to_owned(), tally)
    }
    let agent = Agent::shared().await;
    for (problem, tally) in [
        tally(|| controller::Leases).await,
        tally(|| tokens::Tokens(By::Hand, agent)).await,
        tally(|| keys::Keys(By::Hand)).await,
        tally(|| roles::Roles(By::Hand)).await,
    ] {
        assert_eq!(tally, BTreeMap::from([(problem, 50)]));
    }
}
