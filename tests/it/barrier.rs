//! Reading one's own writes: what each kind of reply makes a cache wait for.

mod counting;
mod model;

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, channel::mpsc};
use k8s_openapi::api::{
    core::v1::{ConfigMap, Pod, Secret},
    rbac::v1::ClusterRole,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, PartialObjectMeta, Patch, PostParams},
    runtime::{controller::Action, reflector::ObjectRef},
};
use kube_steady::{
    Cache, Driver, Error, ErrorKind, ReadinessGate,
    cache::{CacheBuilder, Object},
    driver::Failure,
    gate::Readiness,
    testing::{Fault, Faults, Injection},
    write::Barrier,
};
use serde_json::{Value, json};
use support::{Cluster, LONG, cluster::Kind, soon, unique};

/// A namespace, and a barrier whose requests pass through faults.
struct Bench {
    cluster: Cluster<'static>,
    /// The same namespace, through the barrier.
    ours: Cluster<'static>,
    faults: Faults,
    barrier: Barrier,
}

impl Bench {
    async fn new() -> Self {
        // Only a test that shortens this can pass by way of the relist at the deadline.
        Self::with_timeout(LONG * 2).await
    }

    async fn with_timeout(timeout: Duration) -> Self {
        let cluster = Cluster::shared().await;
        let (faults, client) = cluster.faulty();
        let barrier = Barrier::new(client).timeout(timeout);
        let ours = Cluster {
            client: barrier.client(),
            ..cluster.clone()
        };
        Self {
            cluster,
            ours,
            faults,
            barrier,
        }
    }

    fn builder<K: Kind + Object>(&self) -> CacheBuilder<K> {
        Cache::builder(self.barrier.client()).namespaces([&self.cluster.ns])
    }

    async fn start<K: Object>(&self, builder: CacheBuilder<K>) -> Cache<K> {
        let cache = builder.start();
        cache.ready(LONG).await.unwrap();
        self.faults.clear();
        cache
    }

    async fn cache<K: Kind + Object>(&self) -> Cache<K> {
        self.start(self.builder()).await
    }

    fn hold_watches(&self) -> Injection {
        self.faults
            .inject(Fault::HoldEvents, |it| it.verb() == "watch")
    }

    fn is_behind(&self) -> bool {
        self.barrier.caught_up().now_or_never().is_none()
    }

    async fn caught_up(&self) {
        soon(self.barrier.caught_up()).await.unwrap();
    }

    /// The field selector of each list so far.
    fn lists(&self) -> Vec<String> {
        let requests = self.faults.requests();
        let lists = requests.iter().filter(|it| it.verb() == "list");
        lists
            .map(|it| it.param("fieldSelector").unwrap_or_default())
            .collect()
    }

    fn held<K: Kind + Object>(&self, cache: &Cache<K>, name: &str) -> Option<Arc<K>> {
        cache.get(&self.cluster.reference(name)).unwrap()
    }

    async fn post(&self, name: &str, fields: Value) -> kube::Result<ConfigMap> {
        let map = self.ours.object(name, fields);
        self.ours.api().create(&Default::default(), &map).await
    }
}

const NO_LIST: [&str; 0] = [];

#[tokio::test]
async fn a_write_is_waited_for_in_every_cache_of_its_resource_at_no_cost() {
    let bench = Bench::new().await;
    let typed = bench.cache::<ConfigMap>().await;
    let kind = ApiResource::erase::<ConfigMap>(&());
    let dynamic = Cache::<DynamicObject>::builder_with(bench.barrier.client(), kind.clone());
    let dynamic = bench.start(dynamic).await;
    let metadata = Cache::<PartialObjectMeta<ConfigMap>>::builder(bench.barrier.client());
    let metadata = bench.start(metadata.namespaces([&bench.cluster.ns])).await;

    let hold = bench.hold_watches();
    bench.post("a", json!({})).await.unwrap();
    assert!(bench.is_behind());
    drop(hold);
    bench.caught_up().await;
    let ns = &bench.cluster.ns;
    assert!(bench.held(&typed, "a").is_some());
    assert!(
        metadata
            .get(&ObjectRef::new("a").within(ns))
            .unwrap()
            .is_some()
    );
    assert!(
        dynamic
            .get(&ObjectRef::new_with("a", kind).within(ns))
            .unwrap()
            .is_some()
    );
    assert_eq!(bench.lists(), NO_LIST);
}

#[tokio::test]
async fn a_cluster_scoped_write_is_waited_for() {
    let bench = Bench::new().await;
    let roles = bench
        .start(Cache::<ClusterRole>::builder(bench.barrier.client()))
        .await;
    let api = Api::<ClusterRole>::all(bench.barrier.client());
    let mut role = ClusterRole::default();
    let name = role.metadata.name.insert(unique("a,b=c:d")).clone();

    let _hold = bench.hold_watches();
    let _lost = bench.faults.inject(Fault::LoseReply, |it| it.is_write());
    api.create(&Default::default(), &role).await.unwrap_err();
    bench.caught_up().await;
    assert!(roles.get(&ObjectRef::new(&name)).unwrap().is_some());
    assert_eq!(bench.lists().len(), 1);
}

#[tokio::test]
async fn what_changes_no_cache_is_not_waited_for() {
    let bench = Bench::new().await;
    bench.cluster.config_map("same", json!({})).await;
    let _maps = bench.cache::<ConfigMap>().await;
    let _hold = bench.hold_watches();
    let api = bench.ours.api::<ConfigMap>();

    let dry_run = PostParams {
        dry_run: true,
        ..Default::default()
    };
    api.create(&dry_run, &bench.ours.object("a", json!({})))
        .await
        .unwrap();
    assert!(!bench.is_behind(), "a dry run");
    api.delete("same", &DeleteParams::default().dry_run())
        .await
        .unwrap();
    assert!(!bench.is_behind(), "a dry run of a delete");
    bench.post("Not a name", json!({})).await.unwrap_err();
    assert!(!bench.is_behind(), "a refusal");
    api.delete("absent", &Default::default()).await.unwrap_err();
    assert!(!bench.is_behind(), "a delete of nothing");
    bench.post("same", json!({})).await.unwrap_err();
    assert!(!bench.is_behind(), "a name that the cache knows is taken");
    bench.ours.patch::<ConfigMap>("same", json!({})).await;
    assert!(!bench.is_behind(), "a write that changes nothing");
    bench.ours.create::<Secret>("a", json!({})).await;
    assert!(!bench.is_behind(), "another resource");
    bench.ours.sibling().await.config_map("a", json!({})).await;
    assert!(!bench.is_behind(), "another namespace");
    let _tls = bench
        .start(bench.builder::<Secret>().fields("metadata.name=tls"))
        .await;
    bench.ours.create::<Secret>("b", json!({})).await;
    assert!(!bench.is_behind(), "another name than the one selected");
}

#[tokio::test]
async fn an_event_that_comes_before_its_reply_leaves_nothing_to_wait_for() {
    let bench = Bench::new().await;
    let maps = bench.cache::<ConfigMap>().await;
    let mut changes = maps.changes();
    for verb in ["create", "patch", "delete"] {
        let slow_reply = bench.faults.inject(Fault::HoldEvents, |it| it.is_write());
        let write = async {
            match verb {
                "create" => drop(bench.post("a", json!({})).await),
                "patch" => drop(
                    bench
                        .ours
                        .patch::<ConfigMap>("a", json!({"data": {"k": ""}}))
                        .await,
                ),
                _ => bench.ours.delete::<ConfigMap>("a").await,
            }
        };
        let event = async {
            soon(changes.next()).await;
            assert!(bench.is_behind(), "the {verb} is under way");
            drop(slow_reply);
        };
        tokio::join!(write, event);
        assert!(!bench.is_behind(), "{verb}");
    }
}

#[tokio::test]
async fn a_delete_is_waited_for_by_uid_and_a_namesake_does_not_block() {
    let bench = Bench::new().await;
    let old = bench.cluster.config_map("a", json!({})).await;
    let maps = bench.start(bench.builder::<ConfigMap>()).await;
    let hold = bench.hold_watches();
    bench.ours.delete::<ConfigMap>("a").await;
    bench.cluster.config_map("a", json!({})).await;
    assert!(bench.is_behind());
    drop(hold);
    bench.caught_up().await;
    assert_ne!(bench.held(&maps, "a").and_then(|it| it.uid()), old.uid());
    assert_eq!(bench.lists(), NO_LIST);
}

#[tokio::test]
async fn a_delete_ends_at_terminating_and_the_last_finalizer_at_gone() {
    let bench = Bench::new().await;
    let finalizers = json!({"metadata": {"finalizers": ["steady.test/hold"]}});
    bench.cluster.create::<ConfigMap>("a", finalizers).await;
    let maps = bench.start(bench.builder::<ConfigMap>()).await;
    bench.ours.delete::<ConfigMap>("a").await;
    bench.caught_up().await;
    assert!(
        bench
            .held(&maps, "a")
            .unwrap()
            .metadata
            .deletion_timestamp
            .is_some()
    );

    let hold = bench.hold_watches();
    let none = json!({"metadata": {"finalizers": null}});
    bench.ours.patch::<ConfigMap>("a", none).await;
    assert!(
        bench.is_behind(),
        "the reply has the version that the cache holds"
    );
    drop(hold);
    bench.caught_up().await;
    assert!(bench.held(&maps, "a").is_none());
    assert_eq!(bench.lists(), NO_LIST);
}

#[tokio::test]
async fn a_conflict_waits_for_a_newer_view_unless_the_cache_has_one() {
    let bench = Bench::new().await;
    let stale = bench.cluster.config_map("a", json!({})).await;
    let maps = bench.start(bench.builder::<ConfigMap>()).await;
    let api = bench.ours.api::<ConfigMap>();

    let _hold = bench.hold_watches();
    let newer = bench
        .cluster
        .patch::<ConfigMap>("a", json!({"data": {"k": ""}}))
        .await;
    api.replace("a", &Default::default(), &stale)
        .await
        .unwrap_err();
    assert!(bench.is_behind());
    bench.caught_up().await;
    assert_eq!(bench.held(&maps, "a").unwrap().data, newer.data);

    bench.cluster.config_map("b", json!({})).await;
    bench.post("b", json!({})).await.unwrap_err();
    bench.caught_up().await;
    assert!(bench.held(&maps, "b").is_some());
    assert_eq!(bench.lists(), ["metadata.name=a", "metadata.name=b"]);

    api.replace("a", &Default::default(), &stale)
        .await
        .unwrap_err();
    assert!(!bench.is_behind());
}

#[tokio::test]
async fn an_unknown_outcome_is_settled_by_a_list_that_no_late_event_undoes() {
    let bench = Bench::new().await;
    let maps = bench.start(bench.builder::<ConfigMap>()).await;
    let hold = bench.hold_watches();
    bench.cluster.config_map("a", json!({"k": "old"})).await;
    let api = bench.ours.api::<ConfigMap>();
    let write = async |value: &str| {
        let patch = Patch::Merge(json!({"data": {"k": value}}));
        api.patch("a", &Default::default(), &patch).await
    };
    let value = |map: &ConfigMap| map.data.as_ref().unwrap()["k"].clone();

    let _lost = bench
        .faults
        .inject_once(Fault::LoseReply, |it| it.is_write());
    write("lost").await.unwrap_err();
    bench.caught_up().await;
    assert_eq!(value(&bench.held(&maps, "a").unwrap()), "lost");

    // The body of the reply never comes, and the caller gives up.
    let no_reply = bench.faults.inject(Fault::HoldEvents, |it| it.is_write());
    let served = support::eventually("the write is served", async || {
        bench.cluster.data("a").await["k"] == "cancelled"
    });
    tokio::select! { _ = write("cancelled") => unreachable!(), () = served => {} }
    drop(no_reply);
    bench.caught_up().await;
    assert_eq!(value(&bench.held(&maps, "a").unwrap()), "cancelled");

    for fault in [Fault::Status(500), Fault::respond(200, "{}")] {
        let _fault = bench.faults.inject_once(fault.clone(), |it| it.is_write());
        let is_success = write("never").await.is_ok();
        assert_eq!(is_success, matches!(fault, Fault::Respond(_)));
        assert!(bench.is_behind(), "{fault:?}");
        bench.caught_up().await;
    }
    assert_eq!(bench.lists(), ["metadata.name=a"; 4]);

    let mut changes = maps.changes();
    changes.next().await;
    drop(hold);
    bench.cluster.config_map("later", json!({})).await;
    assert_eq!(
        soon(changes.next()).await.unwrap().reference().name,
        "later"
    );
}

#[tokio::test]
async fn a_deletecollection_lists_its_namespace_and_not_the_cluster() {
    let bench = Bench::new().await;
    bench.cluster.config_map("a", json!({})).await;
    let maps = bench
        .start(Cache::<ConfigMap>::builder(bench.barrier.client()))
        .await;
    let _hold = bench.hold_watches();
    let api = bench.ours.api::<ConfigMap>();
    api.delete_collection(&Default::default(), &Default::default())
        .await
        .unwrap();
    bench.caught_up().await;
    assert!(maps.list_in(&bench.cluster.ns).unwrap().is_empty());
    let requests = bench.faults.requests();
    let lists = requests.iter().filter(|it| it.verb() == "list");
    assert_eq!(
        lists.map(|it| it.namespace()).collect::<Vec<_>>(),
        [Some(&*bench.cluster.ns)]
    );
}

#[tokio::test]
async fn a_delete_outside_the_selector_costs_one_list_of_its_name() {
    let bench = Bench::new().await;
    let maps = bench
        .start(bench.builder::<ConfigMap>().labels("ours"))
        .await;
    bench.post("outside", json!({})).await.unwrap();
    bench.caught_up().await;
    bench.ours.delete::<ConfigMap>("outside").await;
    bench.caught_up().await;
    assert!(maps.list().unwrap().is_empty());
    assert_eq!(bench.lists(), ["metadata.name=outside"]);
}

#[tokio::test]
async fn a_version_that_does_not_parse_or_goes_backwards_is_settled_by_a_list() {
    let bench = Bench::new().await;
    let _maps = bench.cache::<ConfigMap>().await;
    for version in ["opaque", "1"] {
        let reply = json!({"metadata": {"name": "a", "resourceVersion": version}});
        let reply = Fault::respond(201, reply.to_string());
        let _reply = bench.faults.inject(reply, |it| it.is_write());
        bench.post("a", json!({})).await.unwrap();
        assert!(bench.is_behind(), "{version}");
        bench.caught_up().await;
    }
    assert_eq!(bench.lists(), ["metadata.name=a"; 2]);
}

#[tokio::test]
async fn a_create_with_a_generated_name_is_not_repeated_after_a_504() {
    let cluster = Cluster::shared().await;
    // This is kube's own retry middleware, above a server that does the write and then times out.
    let direct = cluster.client.clone();
    let answers = Arc::new(std::sync::Mutex::new(Vec::new()));
    let script = answers.clone();
    let server = tower::service_fn(move |request| {
        let (direct, code) = (direct.clone(), script.lock().unwrap().pop());
        async move {
            let mut response = match code {
                Some(429) => http::Response::new(kube::client::Body::empty()),
                _ => direct.send(request).await?,
            };
            *response.status_mut() = code.map_or(response.status(), |it| it.try_into().unwrap());
            Ok::<_, tower::BoxError>(response)
        }
    });
    let retry = tower::retry::Retry::new(kube::client::retry::RetryPolicy::server_retry(), server);
    let retrying = kube::Client::new(retry, "default");

    for (client, expected) in [(Barrier::new(retrying.clone()).client(), 1), (retrying, 2)] {
        *answers.lock().unwrap() = vec![504u16, 429];
        let sibling = cluster.sibling().await;
        let map: ConfigMap =
            serde_json::from_value(json!({"metadata": {"generateName": "a-"}})).unwrap();
        drop(
            Api::namespaced(client, &sibling.ns)
                .create(&Default::default(), &map)
                .await,
        );
        assert_eq!(sibling.list::<ConfigMap>().await.len(), expected);
    }
}

#[tokio::test]
async fn a_silent_watch_gets_one_relist_and_a_cache_that_stays_behind_is_an_error() {
    let bench = Bench::with_timeout(Duration::from_secs(2)).await;
    let maps = bench.cache::<ConfigMap>().await;
    let _hold = bench.hold_watches();
    bench.post("a", json!({})).await.unwrap();
    bench.caught_up().await;
    assert!(bench.held(&maps, "a").is_some());
    assert_eq!(bench.lists(), [""]);

    let _no_list = bench.faults.inject(Fault::Hang, |it| it.verb() == "list");
    bench.post("b", json!({})).await.unwrap();
    let error = bench.barrier.caught_up().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(error.message().contains(r#"configmaps "b""#), "{error}");
}

#[tokio::test]
async fn a_write_during_a_long_relist_is_left_to_the_next_watch() {
    let patience = Duration::from_secs(2);
    let bench = Bench::with_timeout(patience).await;
    let _maps = bench.cache::<ConfigMap>().await;
    let hold = bench.hold_watches();
    // The list is served at once, and its body arrives late.
    let slow_list = bench
        .faults
        .inject(Fault::HoldEvents, |it| it.verb() == "list");
    bench.post("first", json!({})).await.unwrap();
    soon(slow_list.reached()).await;
    bench.post("second", json!({})).await.unwrap();
    bench.barrier.caught_up().await.unwrap_err();

    let watches = || {
        bench
            .faults
            .requests()
            .iter()
            .filter(|it| it.verb() == "watch")
            .count()
    };
    drop(slow_list);
    support::eventually("it watches again", async || watches() > 0).await;
    bench.cluster.list::<Secret>().await;
    drop(hold);
    bench.caught_up().await;
    assert_eq!(bench.lists(), [""]);
}

#[tokio::test]
async fn creates_that_keep_failing_are_not_listed_after_back_to_back() {
    let bench = Bench::new().await;
    let _maps = bench.cache::<ConfigMap>().await;
    let _down = bench.faults.inject(Fault::Status(500), |it| it.is_write());
    let map = serde_json::from_value(json!({"metadata": {"generateName": "a-"}})).unwrap();
    let began = std::time::Instant::now();
    for _ in 0..4 {
        let created = bench
            .ours
            .api::<ConfigMap>()
            .create(&Default::default(), &map)
            .await;
        created.unwrap_err();
        bench.caught_up().await;
    }
    assert_eq!(bench.lists().len(), 4);
    assert!(began.elapsed() >= Duration::from_millis(250 + 500 + 1000));
}

#[tokio::test]
async fn a_gate_with_a_term_for_each_namespace_costs_one_relist_for_each() {
    struct Shards(String);
    impl ReadinessGate for Shards {
        fn readiness(&self) -> Readiness {
            Readiness::ready()
        }

        fn readiness_in(&self, namespace: &str) -> Readiness {
            Readiness::ready().in_term(u64::from(namespace == self.0))
        }
    }
    let bench = Bench::new().await;
    let other = bench.cluster.sibling().await;
    bench.cluster.config_map("a", json!({})).await;
    other.config_map("b", json!({})).await;
    let maps = bench
        .start(
            bench
                .builder::<ConfigMap>()
                .namespaces([&bench.cluster.ns, &other.ns]),
        )
        .await;
    let reconcile = async |_, _: Arc<()>| Ok::<_, Error>(Action::await_change());
    let outcomes = Driver::new(&maps)
        .gate(Shards(other.ns))
        .drive(reconcile, Arc::new(()));
    assert!(soon(outcomes.take(2).all(async |it| it.is_ok())).await);
    assert!(bench.lists().len() <= 4);
}

#[tokio::test]
async fn a_cache_that_has_failed_or_is_dropped_holds_nobody_back() {
    let bench = Bench::new().await;
    let pods = bench.cache::<Pod>().await;
    let _hold = bench.hold_watches();
    bench.ours.pod("a").await;
    assert!(bench.is_behind());
    drop(pods);
    bench.caught_up().await;

    let _denied = bench
        .faults
        .inject(Fault::Forbidden, |it| it.is("list", "configmaps"));
    let maps = bench.builder::<ConfigMap>().start();
    maps.ready(LONG).await.unwrap_err();
    bench.post("a", json!({})).await.unwrap();
    bench.caught_up().await;
}

/// Reconciles keys that each create the ConfigMap of their name, if the cache lacks it.
struct Creator {
    trigger: mpsc::UnboundedSender<&'static str>,
    outcomes:
        futures::stream::BoxStream<'static, kube_steady::driver::Reconciled<&'static str, Error>>,
}

impl Creator {
    async fn new(bench: &Bench) -> Self {
        let maps = bench.cache::<ConfigMap>().await;
        let reconcile = async |key: &str, context: Arc<(Cluster<'static>, Cache<ConfigMap>)>| {
            let (ours, maps) = &*context;
            if key == "idle" || maps.get(&ours.reference(key))?.is_some() {
                return Ok(Action::await_change());
            }
            let (ours, name) = (ours.clone(), key.to_owned());
            let create = async move { ours.config_map(&name, json!({})).await };
            match key {
                "spawned" => tokio::spawn(create).await.unwrap(),
                _ => create.await,
            };
            Ok(Action::await_change())
        };
        let (trigger, keys) = mpsc::unbounded();
        let outcomes = Driver::for_keys(keys)
            .depends_on(kube_steady::gate::Gates::new().with(maps.clone()))
            .concurrency(1)
            .drive(reconcile, Arc::new((bench.ours.clone(), maps)));
        Self { trigger, outcomes }
    }

    async fn next_after(
        &mut self,
        keys: &[&'static str],
    ) -> Result<&'static str, Failure<&'static str, Error>> {
        for key in keys {
            self.trigger.unbounded_send(key).unwrap();
        }
        soon(self.outcomes.next())
            .await
            .unwrap()
            .map(|(key, _)| key)
    }
}

#[tokio::test]
async fn a_key_waits_for_its_own_write_with_no_slot_while_others_run() {
    let bench = Bench::new().await;
    let mut driver = Creator::new(&bench).await;
    let hold = bench.hold_watches();
    assert_eq!(driver.next_after(&["a"]).await.unwrap(), "a");
    assert_eq!(driver.next_after(&["a", "idle"]).await.unwrap(), "idle");
    drop(hold);
    assert_eq!(driver.next_after(&[]).await.unwrap(), "a");
    assert_eq!(bench.faults.writes().len(), 1);
}

#[tokio::test]
async fn a_write_from_a_spawned_task_holds_every_key_and_a_long_wait_is_an_item() {
    for (first, second) in [("spawned", "idle"), ("a", "a")] {
        let recorder = metrics_util::debugging::DebuggingRecorder::new();
        let _recording = metrics::set_default_local_recorder(&recorder);
        let bench = Bench::with_timeout(Duration::from_millis(200)).await;
        let mut driver = Creator::new(&bench).await;
        let stuck = (
            bench.hold_watches(),
            bench.faults.inject(Fault::Pause, |it| it.verb() == "list"),
        );
        assert_eq!(driver.next_after(&[first]).await.unwrap(), first);
        let failure = driver.next_after(&[second]).await.unwrap_err();
        assert!(matches!(failure, Failure::Source(error) if error.kind() == ErrorKind::Timeout));
        let metrics = recorder.snapshotter().snapshot().into_vec();
        assert!(
            metrics
                .iter()
                .any(|it| it.0.key().name() == "kube_steady_barrier_timeouts_total")
        );

        drop(stuck);
        while driver.next_after(&[]).await.is_err() {}
        assert_eq!(bench.faults.writes().len(), 1);
    }
}
