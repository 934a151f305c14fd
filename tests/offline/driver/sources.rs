//! Predicates, references, and outages of the sources.

use futures::stream;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Node};
use kube::api::{ApiResource, DynamicObject};
use kube_steady::{ReadinessGate, driver::predicates};
use serde_json::Value;
use tokio::time::sleep;

use super::*;

const NOTHING: [&str; 0] = [];

fn app(metadata: Value) -> Deployment {
    object("a", json!({"metadata": metadata}))
}

fn secret(name: &str, version: usize) -> Secret {
    object(name, json!({"type": version.to_string()}))
}

fn naming(name: &str, secret: &str) -> ConfigMap {
    object(name, json!({"data": {"secret": secret}}))
}

fn secret_of(map: &ConfigMap) -> Option<String> {
    map.data.as_ref()?.get("secret").cloned()
}

#[tokio::test(start_paused = true)]
async fn a_filter_drops_what_it_says_but_never_a_new_uid_or_a_deletion() {
    let apps = MemoryCache::new(|it| it);
    let mut outcomes = Driver::new(&apps.cache())
        .filter(|old, new| predicates::generation(old, new) || predicates::labels(old, new))
        .drive(idle, Arc::new(()));
    let mut metadata = json!({"uid": "1", "generation": 1});
    for (field, value, runs) in [
        ("uid", json!("1"), 1),
        ("annotations", json!({"a": "b"}), 0),
        ("generation", json!(2), 1),
        ("labels", json!({"a": "b"}), 1),
        ("uid", json!("2"), 1),
        ("deletionTimestamp", json!("2026-01-01T00:00:00Z"), 1),
        ("annotations", json!({}), 0),
    ] {
        metadata[field] = value;
        apps.insert(&app(metadata.clone())).unwrap();
        assert_eq!(within(1, &mut outcomes).await.len(), runs, "{field}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_filter_sees_each_of_the_changes_that_were_merged() {
    let apps = MemoryCache::new(|it| it);
    let mut outcomes = Driver::new(&apps.cache())
        .filter(predicates::annotations)
        .drive(idle, Arc::new(()));
    let note = |text: &str, generation: i64| {
        let metadata = json!({"annotations": {"note": text}, "generation": generation});
        apps.insert(&app(metadata)).unwrap();
    };
    note("a", 1);
    note("a", 2);
    assert_eq!(within(1, &mut outcomes).await, ["a"], "it is new");
    note("a", 3);
    note("a", 4);
    assert_eq!(within(1, &mut outcomes).await, NOTHING);
    note("b", 5);
    note("a", 6);
    assert_eq!(
        within(1, &mut outcomes).await,
        ["a"],
        "a reconcile may have read b"
    );
}

#[tokio::test(start_paused = true)]
async fn a_secondary_predicate_never_hides_a_delete_or_a_change_of_owner() {
    let (apps, secrets) = (
        MemoryCache::new(|it| it),
        MemoryCache::<Secret>::new(|it| it),
    );
    apps.insert(&app(json!({}))).unwrap();
    let mut outcomes = Driver::new(&apps.cache())
        .owns_if(&secrets.cache(), |_, _| false)
        .drive(idle, Arc::new(()));
    within(1, &mut outcomes).await;
    let owned = |api_version: &str, version: &str| -> Secret {
        let owner =
            json!({"apiVersion": api_version, "kind": "Deployment", "name": "a", "uid": ""});
        object(
            "s",
            json!({"metadata": {"ownerReferences": [owner]}, "type": version}),
        )
    };
    for (api_version, version, runs) in [
        ("other.test/v1", "1", 0),
        ("apps/v1beta2", "1", 1),
        ("apps/v1beta2", "2", 0),
    ] {
        secrets.insert(&owned(api_version, version)).unwrap();
        assert_eq!(
            within(1, &mut outcomes).await.len(),
            runs,
            "{api_version} {version}"
        );
    }
    secrets.delete(&owned("", "")).unwrap();
    assert_eq!(within(1, &mut outcomes).await, ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_cluster_scoped_owner_has_one_key_whatever_its_childrens_namespaces() {
    let kind = ApiResource::erase::<Node>(&());
    let nodes = MemoryCache::new_with(kind.clone(), |it| it);
    nodes.insert(&DynamicObject::new("n", &kind)).unwrap();
    let keys = ["a", "b"].map(|it| ObjectRef::new_with("n", kind.clone()).within(it));
    let mut outcomes = Driver::new(&nodes.cache())
        .trigger(stream::iter(keys))
        .drive(idle, Arc::new(()));
    assert_eq!(within(1, &mut outcomes).await, ["n"]);
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_mapper_or_a_predicate_is_an_item_and_the_driver_goes_on() {
    let secrets = MemoryCache::<Secret>::new(|it| it);
    let keys = |secret: &Secret| {
        assert!(secret.name_any() != "bad", "in the mapper");
        [secret.name_any()]
    };
    let mut outcomes = Driver::for_keys(stream::empty())
        .watches_if(&secrets.cache(), |_, _| panic!("in the predicate"), keys)
        .drive(idle, Arc::new(()));
    secrets.insert(&secret("bad", 1)).unwrap();
    let failure = outcomes.next().await.unwrap().unwrap_err();
    assert_eq!(
        failure.to_string(),
        "a mapper panicked on Secret.v1./bad.ns: in the mapper"
    );
    secrets.insert(&secret("good", 1)).unwrap();
    assert_eq!(rest(&mut outcomes).await, ["good"]);
    secrets.insert(&secret("good", 2)).unwrap();
    assert_eq!(rest(&mut outcomes).await, ["source invalid", "good"]);
}

#[tokio::test(start_paused = true)]
async fn a_reference_follows_the_object_that_makes_it_even_through_an_outage() {
    let (maps, secrets) = (
        MemoryCache::new(|it| it),
        MemoryCache::<Secret>::new(|it| it),
    );
    maps.insert(&naming("a", "one")).unwrap();
    maps.insert(&naming("b", "two")).unwrap();
    let mut outcomes = Driver::new(&maps.cache())
        .references(&secrets.cache(), |map| {
            secret_of(map).map(|it| ObjectRef::new(&it))
        })
        .drive(idle, Arc::new(()));
    within(1, &mut outcomes).await;

    secrets.insert(&secret("one", 1)).unwrap();
    assert_eq!(within(1, &mut outcomes).await, ["a"]);
    let elsewhere = json!({"metadata": {"namespace": "other"}});
    secrets.insert(&object("one", elsewhere)).unwrap();
    assert_eq!(within(1, &mut outcomes).await, NOTHING);

    maps.insert(&naming("a", "three")).unwrap();
    within(1, &mut outcomes).await;
    secrets.delete(&secret("one", 1)).unwrap();
    assert_eq!(within(1, &mut outcomes).await, NOTHING);

    maps.set_readiness(Readiness::failed(broken()));
    secrets.insert(&secret("three", 1)).unwrap();
    assert_eq!(within(1, &mut outcomes).await, ["source unavailable"]);
    maps.set_readiness(Readiness::ready());
    assert_eq!(within(1, &mut outcomes).await, ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_change_that_a_mapper_could_not_look_up_is_mapped_again_after_the_outage() {
    let cases = [(0, &["a"][..]), (2000, &["a", "b"])];
    for (noise, expected) in cases {
        let maps = MemoryCache::new(|it| it.index("secret", secret_of));
        let secrets = MemoryCache::<Secret>::new(|it| it);
        maps.insert(&naming("a", "one")).unwrap();
        maps.insert(&naming("b", "two")).unwrap();
        let index = maps.cache();
        let users = move |secret: &Secret| {
            let users = index.by_index("secret", &secret.name_any());
            users
                .into_iter()
                .flatten()
                .map(|it| ObjectRef::from_obj(&*it))
        };
        let mut outcomes = Driver::new(&maps.cache())
            .watches(&secrets.cache(), users)
            .drive(idle, Arc::new(()));
        within(1, &mut outcomes).await;

        maps.set_readiness(Readiness::failed(broken()));
        (0..noise).for_each(|name| secrets.insert(&secret(&name.to_string(), 1)).unwrap());
        secrets.insert(&secret("one", 1)).unwrap();
        assert_eq!(within(1, &mut outcomes).await, ["source unavailable"]);
        maps.set_readiness(Readiness::ready());
        let mut ran = within(1, &mut outcomes).await;
        ran.sort();
        assert_eq!(ran, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn bare_keys_that_a_mapper_could_not_look_up_at_the_start_still_run() {
    let (secrets, maps) = (
        MemoryCache::<Secret>::new(|it| it),
        MemoryCache::new(|it| it),
    );
    secrets.insert(&secret("one", 1)).unwrap();
    maps.insert(&naming("a", "one")).unwrap();
    maps.set_readiness(Readiness::syncing());
    let lookup = maps.cache();
    let users = move |_: &Secret| lookup.list().into_iter().flatten().map(|it| it.name_any());
    let mut outcomes = Driver::for_keys(stream::empty())
        .watches(&secrets.cache(), users)
        .depends_on(maps.cache())
        .drive(idle, Arc::new(()));
    assert_eq!(rest(&mut outcomes).await, NOTHING);
    maps.set_readiness(Readiness::ready());
    assert_eq!(rest(&mut outcomes).await, ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_recovery_retries_a_reconcile_that_still_runs_though_another_source_is_failed() {
    for run_time in [0, 10] {
        let failed = || MemoryGate::new(Readiness::failed(broken()));
        let (hopeless, healing) = (failed(), failed());
        let reconcile = move |_, source: Arc<MemoryGate>| async move {
            let read = source.readiness().check();
            sleep(seconds(run_time)).await;
            read.map(|()| Action::await_change())
        };
        let mut outcomes = Driver::for_keys(stream::iter(["a"]))
            .depends_on(hopeless)
            .depends_on(healing.clone())
            .run(reconcile, never_again, Arc::new(healing.clone()));
        tokio::spawn(async move {
            sleep(seconds(5)).await;
            healing.set_readiness(Readiness::ready());
        });
        assert_eq!(
            rest(&mut outcomes).await,
            ["source unavailable", "a unavailable", "a"]
        );
    }
}
