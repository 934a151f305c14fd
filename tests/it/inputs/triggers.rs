//! A key runs again when something that its last reconcile read has changed.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures::stream::BoxStream;
use kube_steady::{driver::predicates, testing::MemoryCache};
use parking_lot::Mutex;
use support::logs::Logs;

use super::*;

#[tokio::test]
async fn a_read_of_an_object_or_of_its_absence_is_a_trigger() {
    let scene = Scene::new().await;
    let after = |parent: &Parent, inputs: &Cache<Secret>| {
        let value = inputs
            .get(&beside(parent, "input"))?
            .map(|it| it.labels().get("value").cloned().unwrap_or_default());
        Ok(ChildSet::new().with(map(
            "a",
            json!({"value": value.unwrap_or("missing".into())}),
        )))
    };
    let _running = scene.run_children(|| named(["a"]), after).await;
    scene.raise_size().await;
    let shows = async |value: &str| {
        eventually(&format!("the child says {value}"), async || {
            scene
                .cluster
                .data("a")
                .await
                .get("value")
                .is_some_and(|it| it == value)
        })
        .await
    };
    shows("missing").await;
    scene
        .cluster
        .create::<Secret>("input", json!({"metadata": {"labels": {"value": "1"}}}))
        .await;
    shows("1").await;
    scene
        .cluster
        .patch::<Secret>("input", json!({"metadata": {"labels": {"value": "2"}}}))
        .await;
    shows("2").await;
    scene.cluster.delete::<Secret>("input").await;
    shows("missing").await;
}

/// ConfigMaps that are reconciled, and Secrets that they read. Time is paused.
struct Doubles {
    maps: MemoryCache<ConfigMap>,
    secrets: MemoryCache<Secret>,
}

fn labelled<K: serde::de::DeserializeOwned>(name: &str, labels: Value) -> K {
    serde_json::from_value(json!({"metadata": {"namespace": "ns", "name": name, "labels": labels}}))
        .unwrap()
}

fn secret(name: &str) -> ObjectRef<Secret> {
    ObjectRef::new(name).within("ns")
}

impl Doubles {
    fn new() -> Self {
        let by_group = |it: &Secret| it.labels().get("group").cloned();
        let doubles = Self {
            maps: MemoryCache::new(|it| it),
            secrets: MemoryCache::new(|it| it.index("group", by_group)),
        };
        doubles
            .maps
            .insert(&labelled("a", json!({"reads": "x"})))
            .unwrap();
        doubles
    }

    fn drive(
        &self,
        driver: Driver<ObjectRef<ConfigMap>, Arc<ConfigMap>>,
        read: impl Fn(&ConfigMap, &Cache<Secret>) + Send + 'static,
    ) -> BoxStream<'static, ()> {
        let secrets = self.secrets.cache();
        let reconcile = move |map: Arc<ConfigMap>, _| {
            read(&map, &secrets);
            async { Ok::<_, Error>(Action::await_change()) }
        };
        driver
            .drive(reconcile, Arc::new(()))
            .map(|it| drop(it.unwrap()))
            .boxed()
    }

    fn set(&self, name: &str, labels: Value) {
        self.secrets.insert(&labelled(name, labels)).unwrap();
    }
}

/// How many reconciles run within the next five seconds.
async fn runs(outcomes: &mut BoxStream<'static, ()>) -> usize {
    outcomes
        .take_until(Box::pin(tokio::time::sleep(Duration::from_secs(5))))
        .count()
        .await
}

fn read_named(map: &ConfigMap, secrets: &Cache<Secret>) {
    secrets.get(&secret(&map.labels()["reads"])).unwrap();
}

#[tokio::test(start_paused = true)]
async fn triggers_follow_the_last_reconcile_and_end_with_its_object() {
    let doubles = Doubles::new();
    let mut outcomes = doubles.drive(Driver::new(&doubles.maps.cache()), read_named);
    assert_eq!(runs(&mut outcomes).await, 1);
    doubles.set("y", json!({}));
    assert_eq!(runs(&mut outcomes).await, 0);
    doubles
        .maps
        .insert(&labelled("a", json!({"reads": "y"})))
        .unwrap();
    assert_eq!(runs(&mut outcomes).await, 1);
    doubles.set("x", json!({}));
    assert_eq!(runs(&mut outcomes).await, 0);
    doubles.set("y", json!({"v": "2"}));
    assert_eq!(runs(&mut outcomes).await, 1);
    doubles.maps.delete(&labelled("a", json!({}))).unwrap();
    doubles.set("y", json!({"v": "3"}));
    assert_eq!(runs(&mut outcomes).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_change_between_a_read_and_the_end_of_its_reconcile_is_not_lost() {
    let reads: [fn(&Cache<Secret>); 3] = [
        |it| drop(it.get(&secret("x"))),
        |it| drop(it.list()),
        |it| drop(it.by_index("group", "g")),
    ];
    for read in reads {
        let doubles = Doubles::new();
        let secrets = Mutex::new(Some(doubles.secrets.clone()));
        let mut outcomes = doubles.drive(Driver::new(&doubles.maps.cache()), move |_, cache| {
            read(cache);
            secrets
                .lock()
                .take()
                .inspect(|it| it.insert(&labelled("x", json!({"group": "g"}))).unwrap());
        });
        assert_eq!(runs(&mut outcomes).await, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_runs_once_for_a_burst_and_an_index_only_for_its_key() {
    let doubles = Doubles::new();
    let mut listing = doubles.drive(Driver::new(&doubles.maps.cache()), |_, it| drop(it.list()));
    let mut indexing = doubles.drive(Driver::new(&doubles.maps.cache()), |_, it| {
        drop(it.by_index("group", "g"))
    });
    assert_eq!(
        (runs(&mut listing).await, runs(&mut indexing).await),
        (1, 1)
    );
    let burst = async {
        for count in 0..100 {
            doubles.set(&count.to_string(), json!({"group": "other"}));
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    assert_eq!(
        tokio::join!(runs(&mut listing), runs(&mut indexing), burst),
        (1, 0, ())
    );
    for group in ["g", "left"] {
        doubles.set("0", json!({"group": group}));
        assert_eq!(runs(&mut indexing).await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_declared_predicate_decides_for_the_objects_that_it_covers() {
    for is_list in [false, true] {
        let doubles = Doubles::new();
        doubles.set("x", json!({}));
        doubles.set("y", json!({}));
        let covers_x =
            |it: &Secret| (it.name_any() == "x").then(|| ObjectRef::new("a").within("ns"));
        let driver = Driver::new(&doubles.maps.cache()).watches_if(
            &doubles.secrets.cache(),
            predicates::annotations,
            covers_x,
        );
        let mut outcomes = doubles.drive(driver, move |_, it| match is_list {
            true => drop(it.list()),
            false => drop(["x", "y"].map(|name| it.get(&secret(name)))),
        });
        assert_eq!(runs(&mut outcomes).await, 1);
        doubles.set("x", json!({"v": "2"}));
        assert_eq!(runs(&mut outcomes).await, 0);
        doubles.set("y", json!({"v": "2"}));
        assert_eq!(runs(&mut outcomes).await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_on_a_spawned_task_counts_if_the_scope_is_carried() {
    let doubles = Doubles::new();
    let (secrets, count) = (doubles.secrets.cache(), Arc::new(AtomicUsize::new(0)));
    let reconcile = move |_, count: Arc<AtomicUsize>| {
        let secrets = secrets.clone();
        async move {
            count.fetch_add(1, SeqCst);
            tokio::spawn(kube_steady::scope::carry(async move {
                secrets.get(&secret("x"))
            }))
            .await
            .unwrap()?;
            Ok::<_, Error>(Action::await_change())
        }
    };
    let mut outcomes = Driver::new(&doubles.maps.cache())
        .drive(reconcile, count.clone())
        .map(drop)
        .boxed();
    runs(&mut outcomes).await;
    doubles.set("x", json!({}));
    runs(&mut outcomes).await;
    assert_eq!(count.load(SeqCst), 2);
}

#[tokio::test(start_paused = true)]
async fn the_span_names_the_input_that_caused_a_run() {
    let (logs, _capturing) = Logs::capture("info");
    let doubles = Doubles::new();
    let mut outcomes = doubles.drive(Driver::new(&doubles.maps.cache()), |map, secrets| {
        read_named(map, secrets);
        tracing::info!("at work");
    });
    runs(&mut outcomes).await;
    doubles.set("x", json!({}));
    runs(&mut outcomes).await;
    assert!(
        logs.text()
            .lines()
            .last()
            .unwrap()
            .contains(r#"input="secrets ns/x""#),
        "{}",
        logs.text()
    );
}
