//! Random histories of three lagging caches, on the real API server.
//!
//! A child is wanted while a Secret of its name exists, which is read with `get`, or while a ServiceAccount of its
//! name is listed.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::ServiceAccount;
use parking_lot::Mutex;

use super::*;

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// The inputs that exist, by kind and name.
type World = BTreeSet<(&'static str, &'static str)>;

#[derive(Default)]
struct History {
    /// Each state from the moment when the write that leads to it is sent.
    worlds: Vec<World>,
    /// The newest state whose write has been answered.
    settled: usize,
    /// For each child, the state that held when the reconciles that do not want it began.
    unwanted_since: BTreeMap<&'static str, usize>,
    last_seen: World,
    removals: usize,
    violations: Vec<String>,
}

fn wants(world: &World, name: &str) -> bool {
    world.iter().any(|(_, it)| *it == name)
}

async fn run(seed: u64) -> usize {
    let scene = Scene::new().await;
    let accounts = Cache::<ServiceAccount>::builder(scene.barrier.client())
        .namespaces([&scene.cluster.ns])
        .start();
    accounts.ready(LONG).await.unwrap();
    let history = Arc::new(Mutex::new(History {
        worlds: vec![World::new()],
        ..History::default()
    }));
    let is_reconciling = Arc::new(tokio::sync::Mutex::new(()));

    let shared = Arc::new((
        scene.inputs.clone(),
        accounts,
        scene.children.clone(),
        history.clone(),
        is_reconciling.clone(),
    ));
    let _running = scene.run(move |parent| {
        let shared = shared.clone();
        async move {
            let (secrets, accounts, children, history, is_reconciling) = &*shared;
            let _reconciling = is_reconciling.lock().await;
            let listed = accounts.list()?;
            let mut seen = World::new();
            for name in NAMES {
                seen.extend(
                    secrets
                        .get(&beside(&parent, name))?
                        .map(|_| ("secrets", name)),
                );
                seen.extend(
                    listed
                        .iter()
                        .find(|it| it.name_any() == name)
                        .map(|_| ("serviceaccounts", name)),
                );
            }
            {
                let history = &mut *history.lock();
                history.unwanted_since.retain(|name, _| !wants(&seen, name));
                for name in NAMES.into_iter().filter(|it| !wants(&seen, it)) {
                    history
                        .unwanted_since
                        .entry(name)
                        .or_insert(history.settled);
                }
                history.last_seen = seen.clone();
            }
            let outcome = children
                .reconcile(
                    &parent,
                    named(NAMES.into_iter().filter(|it| wants(&seen, it))),
                )
                .await;
            let report = outcome
                .clone()
                .unwrap_or_else(|error| error.report().cloned().unwrap());
            let history = &mut *history.lock();
            for removal in report
                .entries()
                .iter()
                .filter(|it| it.reason() == Reason::Removed)
            {
                let name = removal.subject().rsplit('/').next().unwrap();
                history.removals += 1;
                if history.worlds[history.unwanted_since[name]..]
                    .iter()
                    .all(|world| wants(world, name))
                {
                    history
                        .violations
                        .push(format!("{name} went in state {}", history.settled));
                }
            }
            outcome
        }
    });

    let mut random = fastrand::Rng::with_seed(seed);
    let mut holds: BTreeMap<&str, Injection> = BTreeMap::new();
    let mut world = World::new();
    for _ in 0..120 {
        if random.u8(..4) == 0 {
            let resource = random
                .choice(["secrets", "serviceaccounts", "configmaps"])
                .unwrap();
            if holds.remove(resource).is_none() {
                holds.insert(resource, scene.hold(resource));
            }
            continue;
        }
        let input = (
            random.choice(["secrets", "serviceaccounts"]).unwrap(),
            random.choice(NAMES).unwrap(),
        );
        let is_new = !world.remove(&input) && world.insert(input);
        history.lock().worlds.push(world.clone());
        match (input, is_new) {
            (("secrets", name), true) => {
                drop(scene.cluster.create::<Secret>(name, json!({})).await)
            }
            (("secrets", name), false) => scene.cluster.delete::<Secret>(name).await,
            ((_, name), true) => drop(
                scene
                    .cluster
                    .create::<ServiceAccount>(name, json!({}))
                    .await,
            ),
            ((_, name), false) => scene.cluster.delete::<ServiceAccount>(name).await,
        }
        history.lock().settled += 1;
        // Two live reads are not one instant, so at most one write falls within a reconcile.
        tokio::time::sleep(Duration::from_millis(random.u64(..30))).await;
        drop(is_reconciling.lock().await);
    }
    drop(holds);

    let wanted = Vec::from_iter(NAMES.into_iter().filter(|it| wants(&world, it)));
    eventually("the children follow the final state", async || {
        scene.child_names().await == wanted && history.lock().last_seen == world
    })
    .await;
    let history = history.lock();
    assert!(
        history.violations.is_empty(),
        "seed {seed}: {:?}",
        history.violations
    );
    history.removals
}

#[tokio::test]
async fn no_removal_lacks_a_true_reason_and_every_unwanted_child_goes() {
    let removals = futures::future::join_all((0..6).map(run)).await;
    assert!(removals.iter().sum::<usize>() >= 6, "{removals:?}");
}
