//! What a pass sends and reports for one copy, and when it stops trying.

use futures::FutureExt;
use kube_steady::{
    Reason::*,
    gate::Readiness,
    testing::{Faults, MemoryGate},
};

use super::*;
use support::soon;

fn sent(faults: &Faults, to: &Cluster<'_>) -> Vec<String> {
    let requests = faults
        .requests()
        .into_iter()
        .filter(|it| it.namespace() == Some(&to.ns));
    requests
        .map(|it| it.verb().to_owned())
        .filter(|verb| verb != "list" && verb != "watch")
        .collect()
}

#[tokio::test]
async fn only_a_conflict_is_tried_again_each_time_from_a_read_and_not_for_ever() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    parent.config_map("a", json!({})).await;
    let (faults, client) = parent.faulty();
    let propagator = family.through::<ConfigMap>(&client);
    let refused = faults.inject(Fault::Status(409), |it| it.is_write());
    assert_eq!(reasons(soon(propagator.sweep()).await), [Deferred]);
    assert_eq!(
        sent(&faults, child),
        ["create", "get", "create", "get", "create"]
    );
    drop(refused);

    faults.clear();
    let _refused = faults.inject(Fault::Status(500), |it| it.is_write());
    assert_eq!(
        propagator.sweep().await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
    assert_eq!(sent(&faults, child), ["create"]);
}

#[tokio::test]
async fn a_namesake_that_the_cache_has_not_seen_is_reported_in_a_dry_run_too() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    parent.config_map("a", json!({})).await;
    let (faults, client) = parent.faulty();
    let propagator = family.through::<ConfigMap>(&client);
    propagator.cache().ready(LONG).await.unwrap();
    let _blind = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
    child.config_map("a", json!({})).await;
    assert_eq!(reasons(propagator.sweep().await), [NameTaken]);
    assert_eq!(reasons(propagator.dry_run(true).sweep().await), [NameTaken]);
}

#[tokio::test]
async fn the_report_says_why_a_copy_went_and_who_has_a_name() {
    let Family {
        parent,
        child,
        routes,
    } = &Family::new().await;
    let other = &parent.sibling().await;
    let [first, second] = if parent.ns < other.ns {
        [parent, other]
    } else {
        [other, parent]
    };
    let details = async || {
        let report = start::<ConfigMap>(&parent.client, &[parent, other, child], routes)
            .sweep()
            .await
            .unwrap();
        report
            .entries()
            .iter()
            .map(|it| it.detail().to_owned())
            .collect::<Vec<_>>()
    };
    routes.set(other, child, Ok(Verdict::Belongs));
    first.config_map("a", json!({})).await;
    second.config_map("a", json!({})).await;
    let outranked = format!(
        "no copy from {}: the source in {} outranks it",
        second.ns, first.ns
    );
    assert_eq!(details().await, [format!("from {}", first.ns), outranked]);

    // The cached rule still nominates the second source, which is there but no longer belongs.
    let view = routes.live.lock().clone();
    routes.lag(view);
    routes.set(second, child, Ok(Verdict::DoesNotBelong));
    first.delete::<ConfigMap>("a").await;
    assert_eq!(
        details().await,
        [format!("its source in {} is gone", first.ns)]
    );

    child.config_map("a", json!({})).await;
    let taken = format!(
        "no copy from {}: an object that is not our copy has the name",
        second.ns
    );
    assert_eq!(details().await, [taken]);
}

#[tokio::test]
async fn a_frozen_copy_outlives_its_source_but_freezes_no_other() {
    struct Frozen(Routes);
    #[async_trait]
    impl Rule<ConfigMap> for Frozen {
        fn targets(&self, source: &ConfigMap) -> Result<Vec<String>> {
            self.0.targets(source)
        }
        async fn belongs(&self, source: &ConfigMap, namespace: &str) -> Result<Verdict> {
            self.0.belongs(source, namespace).await
        }
        async fn is_frozen(&self, _: &str, _: &str) -> Result<bool> {
            Ok(true)
        }
    }
    let family @ Family {
        parent,
        child,
        routes,
    } = &Family::new().await;
    parent.config_map("copied", json!({})).await;
    family.sweep::<ConfigMap>().await;
    parent.delete::<ConfigMap>("copied").await;
    parent.config_map("never-copied", json!({})).await;
    let (faults, client) = parent.faulty();
    let cache = Cache::builder(client).namespaces([&parent.ns, &child.ns]);
    let propagator = Propagator::new(cache, "test", Frozen(routes.clone()));
    propagator.cache().ready(LONG).await.unwrap();
    let _blind = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
    parent.delete::<ConfigMap>("never-copied").await;
    assert_eq!(
        (reasons(propagator.sweep().await), faults.writes().len()),
        (vec![CannotTell], 0)
    );
}

#[tokio::test]
async fn a_namespace_that_leaves_the_scope_during_a_pass_is_no_failure() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    parent.config_map("a", json!({})).await;
    family.sweep::<ConfigMap>().await;
    parent.delete::<ConfigMap>("a").await;
    let (faults, client) = parent.faulty();
    let propagator = &family.through::<ConfigMap>(&client);
    let pause = faults.inject_once(Fault::Pause, |it| it.verb() == "get");
    let narrow = async move {
        pause.reached().await;
        propagator.cache().set_namespaces([&child.ns]).unwrap();
    };
    let (result, ()) = soon(async { tokio::join!(propagator.sweep(), narrow) }).await;
    assert_eq!(
        (reasons(result), faults.writes().len()),
        (vec![OutOfScope], 0)
    );
}

#[tokio::test]
async fn a_standby_does_not_wait_for_its_cache() {
    let family @ Family { parent, .. } = &Family::new().await;
    let (faults, client) = parent.faulty();
    let _never_syncs = faults.inject(Fault::Hang, |_| true);
    let propagator = family
        .through::<ConfigMap>(&client)
        .gate(MemoryGate::new(Readiness::standby()));
    assert_eq!(
        propagator
            .sweep()
            .now_or_never()
            .unwrap()
            .unwrap_err()
            .kind(),
        ErrorKind::NotLeader
    );
    assert!(format!("{propagator:?}").contains(r#"owner: "test""#));
}

#[tokio::test]
async fn a_large_sweep_gives_other_tasks_a_turn_now_and_then() {
    let Family { parent, routes, .. } = &Family::new().await;
    parent.config_map("a", json!({})).await;
    for n in 0..1000 {
        routes.set(
            parent,
            &Cluster {
                ns: format!("far-{n}"),
                ..parent.clone()
            },
            Ok(Verdict::Belongs),
        );
    }
    let propagator = start::<ConfigMap>(&parent.client, &[parent], routes);
    propagator.cache().ready(LONG).await.unwrap();
    let mut sweep = propagator.sweep().boxed();
    let (turns, result) = (0..20)
        .find_map(|turn| Some((turn, (&mut sweep).now_or_never()?)))
        .expect("it ends");
    assert_eq!((turns > 1, result.unwrap().count(OutOfScope)), (true, 1001));
}

#[tokio::test]
async fn a_name_that_nothing_has_or_wants_costs_one_read() {
    let family @ Family { parent, .. } = &Family::new().await;
    for dry_run in [false, true] {
        let (faults, client) = parent.faulty();
        let propagator = family.through::<ConfigMap>(&client).dry_run(dry_run);
        assert_eq!(
            reasons(propagator.reconcile(&parent.ns, "nothing").await),
            []
        );
        assert_eq!(sent(&faults, parent), ["get"]);
    }
}
