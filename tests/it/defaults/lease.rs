//! An operator takes a Lease unless it is told not to, and a new term costs as little as it can.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::api::coordination::v1::Lease;
use kube_steady::{Driver, gate::State, leadership::Leadership};

use super::*;

async fn reaches(operator: &Operator, state: State) {
    eventually("the Lease is decided", async || {
        operator.gate().readiness().state() == state
    })
    .await;
}

#[tokio::test]
async fn the_second_replica_stands_by_and_warns_if_its_namespaces_differ() {
    let cluster = Cluster::shared().await;
    let (logs, _capturing) = Logs::capture("kube_steady=warn");
    let replica = |namespaces: &[&str]| {
        let client = in_own_namespace(&cluster, cluster.client.clone());
        Operator::builder(client, "My_Operator")
            .namespaces(namespaces.to_vec())
            .build()
    };
    let leader = replica(&["a", "b"]);
    leader.gate().ready(LONG).await.unwrap();
    assert!(cluster.get::<Lease>("my-operator").await.is_some());

    let twin = replica(&["b", "a"]);
    reaches(&twin, State::Standby).await;
    assert_eq!(logs.text(), "");
    let other_shard = replica(&["c"]);
    reaches(&other_shard, State::Standby).await;
    assert!(
        logs.text().contains("give each a Lease of its own"),
        "{}",
        logs.text()
    );
}

#[tokio::test]
async fn the_manifest_puts_the_default_lease_beside_the_service_account() {
    let builder = || Operator::builder(kube_steady::offline_client(), NAME);
    let manifest = builder()
        .build()
        .manifest("ops", "account")
        .unwrap()
        .to_string();
    assert!(
        manifest.contains("leases") && !manifest.contains("default"),
        "{manifest}"
    );
    let without = builder().without_lease().build();
    assert_eq!(without.manifest("ops", "account").unwrap().to_string(), "");
    without.gate().ready(Duration::ZERO).await.unwrap();
}

/// An operator of two drivers in two namespaces, and the namespaces that it has reconciled.
struct Replica {
    faults: Faults,
    operator: Operator,
    reconciled: Arc<Mutex<BTreeSet<String>>>,
}

impl Replica {
    async fn new(here: &Cluster<'_>, there: &Cluster<'_>) -> Self {
        let (faults, client) = here.faulty();
        let lease = Leadership::builder(client.clone(), &here.ns, "lease")
            .retry_period(Duration::from_millis(100));
        let operator = Operator::builder(client, NAME)
            .namespaces([&here.ns, &there.ns])
            .lease_with(lease)
            .build();
        let maps = operator.cache::<ConfigMap>().start();
        let secrets = operator.cache::<Secret>().start();
        let reconciled = Arc::new(Mutex::new(BTreeSet::new()));
        for _ in 0..2 {
            let reconcile =
                async |map: Arc<ConfigMap>, reconciled: Arc<Mutex<BTreeSet<String>>>| {
                    reconciled.lock().unwrap().insert(map.namespace().unwrap());
                    Ok::<_, Error>(Action::await_change())
                };
            operator.drive(
                Driver::new(&maps).owns(&secrets),
                reconcile,
                reconciled.clone(),
            );
        }
        maps.ready(LONG).await.unwrap();
        secrets.ready(LONG).await.unwrap();
        Self {
            faults,
            operator,
            reconciled,
        }
    }

    /// Runs until `namespaces` have been reconciled, and gives the number of lists of ConfigMaps.
    async fn run_until(self, namespaces: &[&str]) -> usize {
        let has_run = async || {
            namespaces
                .iter()
                .all(|it| self.reconciled.lock().unwrap().contains(*it))
        };
        self.operator
            .run_until(eventually("the keys have run", has_run))
            .await
            .unwrap();
        self.faults
            .requests()
            .iter()
            .filter(|it| it.is("list", "configmaps"))
            .count()
    }
}

async fn two_namespaces() -> (Cluster<'static>, Cluster<'static>) {
    let here = Cluster::shared().await;
    let there = here.sibling().await;
    here.config_map("a", json!({})).await;
    there.config_map("a", json!({})).await;
    (here, there)
}

#[tokio::test]
async fn a_first_term_lists_nothing_twice_and_a_takeover_lists_each_cache_once_more() {
    let (here, there) = two_namespaces().await;
    let first = Replica::new(&here, &there).await;
    reaches(&first.operator, State::Ready).await;
    let second = Replica::new(&here, &there).await;
    reaches(&second.operator, State::Standby).await;
    assert_eq!(first.run_until(&[&here.ns, &there.ns]).await, 2);
    assert_eq!(second.run_until(&[&here.ns, &there.ns]).await, 4);
}

#[tokio::test]
async fn a_takeover_does_not_wait_for_another_namespace_whose_lists_fail() {
    for fault in [Fault::Status(500), Fault::Hang] {
        let (here, there) = two_namespaces().await;
        let first = Replica::new(&here, &there).await;
        reaches(&first.operator, State::Ready).await;
        let second = Replica::new(&here, &there).await;
        let failing = there.ns.clone();
        let _failing = second.faults.inject(fault, move |it| {
            it.is("list", "secrets") && it.namespace() == Some(&failing)
        });
        first.run_until(&[]).await;
        let reconciled = second.reconciled.clone();
        second.run_until(&[&here.ns]).await;
        assert!(!reconciled.lock().unwrap().contains(&there.ns));
    }
}

#[tokio::test]
async fn a_cache_that_cannot_list_after_a_takeover_fails_its_reads_and_holds_no_key() {
    let (here, there) = two_namespaces().await;
    let first = Replica::new(&here, &there).await;
    reaches(&first.operator, State::Ready).await;
    let second = Replica::new(&here, &there).await;
    let _failing = second
        .faults
        .inject(Fault::Status(500), |it| it.is("list", "secrets"));
    let services = second.operator.cache::<Service>().start();
    services.ready(LONG).await.unwrap();
    let _failing_too = second
        .faults
        .inject(Fault::Status(500), |it| it.is("list", "services"));
    first.run_until(&[]).await;
    second.run_until(&[&here.ns, &there.ns]).await;
    let error = services.list_in(&here.ns).unwrap_err();
    assert!(error.message().contains("list services"), "{error}");
}

#[tokio::test]
async fn an_operator_with_bad_input_has_no_lease_and_writes_nothing() {
    let cluster = Cluster::shared().await;
    let operator = Operator::builder(cluster.client.clone(), "example.com/operator").build();
    let error = operator
        .writer::<ConfigMap>(["create"])
        .create(&cluster.object("a", json!({})))
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), cluster.get::<ConfigMap>("a").await),
        (ErrorKind::Invalid, None)
    );
}
