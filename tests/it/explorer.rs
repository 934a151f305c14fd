//! Every reconciler under every fault, and the naive ones under the same.

mod controller;
mod keys;
mod roles;
mod tokens;

use std::time::Duration;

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
    assert!(
        ["request:", "fault:", &format!("KUBE_STEADY_REPLAY='{id}'")]
            .iter()
            .all(|it| found.to_string().contains(it)),
        "{found}"
    );
    // The explorer does not control threads, and on a busy machine a cache may catch up first.
    for _ in 0..3 {
        if let Err(again) = Explorer::new(scenario()).replay(&id).run().await {
            assert_eq!(again.problem(), found.problem());
            return found;
        }
    }
    panic!("it does not replay: {found}");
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
    assert!(
        found.id().unwrap().ends_with("at list tokens #1") && found.problem().contains("live pod"),
        "{found}"
    );
    let found = counterexample(|| keys::Keys(By::Hand)).await;
    assert!(found.problem().contains("lost the key"), "{found}");
    let found = counterexample(|| roles::Roles(By::Hand)).await;
    assert!(
        found.problem().contains("was deleted") || found.problem().contains("converge"),
        "{found}"
    );
}

#[tokio::test]
async fn it_finds_the_bug_in_an_ordinary_controller() {
    let found = counterexample(|| controller::Leases).await;
    assert!(found.problem().contains("live pod"), "{found}");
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
    assert!(
        stuck.problem().contains("did not converge")
            && stuck.id().unwrap().starts_with("Hang at get /version"),
        "{stuck}"
    );
    let panicking = Explorer::new(Reader {
        through_faults: true,
        unwraps: true,
    });
    let panicked = panicking
        .disruptions([Disruption::ServerError])
        .run()
        .await
        .unwrap_err();
    assert!(
        panicked.problem().contains("panicked: on purpose") && panicked.id().is_some(),
        "{panicked}"
    );
    assert!(
        explorer(false)
            .run()
            .await
            .unwrap_err()
            .problem()
            .contains("no fault was injected")
    );
    assert!(
        explorer(true)
            .replay("nonsense")
            .run()
            .await
            .unwrap_err()
            .problem()
            .contains("not the id")
    );
}
