//! A `Scenario`: the order of its faults, what a crash stops, and how it is judged.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures::StreamExt;
use http_body_util::{BodyExt, StreamBody};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use serde_json::json;

use super::{controller::Leases, *};

/// A client whose watch events each take `delay` to arrive, as those of a busy server do.
fn with_slow_watches(client: Client, delay: Duration) -> Client {
    let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let client = client.clone();
        async move {
            let is_watch = request.uri().to_string().contains("watch=true");
            let response = client.send(request).await?;
            Ok::<_, kube::Error>(response.map(|body| {
                StreamBody::new(body.into_data_stream().then(move |data| async move {
                    if is_watch {
                        tokio::time::sleep(delay).await;
                    }
                    data.map(http_body::Frame::data)
                }))
            }))
        }
    });
    Client::new(service, "default")
}

#[tokio::test]
async fn a_stale_cache_lasts_until_the_other_watches_have_delivered() {
    struct Slow;
    #[async_trait]
    impl Scenario for Slow {
        type World = <Leases as Scenario>::World;

        async fn arrange(&self) -> Self::World {
            Leases.arrange().await
        }
        async fn run(&self, (cluster, _): &Self::World, faults: Faults) {
            let slow = with_slow_watches(cluster.client.clone(), Duration::from_secs(2));
            controller::operator(faults.client(slow), &cluster.ns).await;
        }
        async fn rival(&self, world: &Self::World) {
            // The Lease must come as an event, so the first list of Leases has to be over.
            while !self.converged(world).await {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            Leases.rival(world).await;
        }
        async fn converged(&self, world: &Self::World) -> bool {
            Leases.converged(world).await
        }
        async fn check(&self, world: &Self::World) -> Result<(), String> {
            Leases.check(world).await
        }
    }
    let explorer = Explorer::new(Slow).replay("StaleCache at watch pods #1");
    let found = explorer.run().await.unwrap_err();
    assert_eq!(found.problem(), "the Lease of a live pod was deleted");
}

#[tokio::test]
async fn a_crash_cuts_off_a_task_that_was_left_running() {
    #[derive(Default)]
    struct Counts {
        starts: AtomicUsize,
        reads_by_the_first: AtomicUsize,
        reads_by_the_second: AtomicUsize,
    }
    struct Leaky;
    #[async_trait]
    impl Scenario for Leaky {
        type World = (Cluster<'static>, std::sync::Arc<Counts>);

        async fn arrange(&self) -> Self::World {
            (Cluster::shared().await, Default::default())
        }
        async fn run(&self, (cluster, counts): &Self::World, faults: Faults) {
            let client = faults.client(cluster.client.clone());
            if counts.starts.fetch_add(1, SeqCst) > 0 {
                client.apiserver_version().await.unwrap();
                counts.reads_by_the_second.fetch_add(1, SeqCst);
                return;
            }
            let leaked = client.clone();
            let counts = counts.clone();
            tokio::spawn(async move {
                while counts.starts.load(SeqCst) == 1 {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                leaked.list_core_api_versions().await.unwrap();
                counts.reads_by_the_first.fetch_add(1, SeqCst);
            });
            client.apiserver_version().await.unwrap();
        }
        async fn rival(&self, _: &Self::World) {}
        async fn converged(&self, (_, counts): &Self::World) -> bool {
            counts.reads_by_the_second.load(SeqCst) > 1
        }
        async fn check(&self, (_, counts): &Self::World) -> Result<(), String> {
            require(
                counts.reads_by_the_first.load(SeqCst) == 0,
                "a task of the crashed operator got an answer",
            )
        }
    }
    for id in ["Crash at get /version #1", "CrashAfter at get /version #1"] {
        assert_eq!(
            Explorer::new(Leaky)
                .replay(id)
                .run()
                .await
                .unwrap()
                .schedules(),
            1
        );
    }
}

/// Makes a ConfigMap with a generated name, and again at once if that seems to fail. It then
/// deletes all but one, so that the scenario's own checks see nothing.
struct Hasty;

#[async_trait]
impl Scenario for Hasty {
    type World = Cluster<'static>;

    async fn arrange(&self) -> Self::World {
        Cluster::shared().await
    }
    async fn run(&self, cluster: &Self::World, faults: Faults) {
        let api = Api::<ConfigMap>::namespaced(faults.client(cluster.client.clone()), &cluster.ns);
        let wanted = serde_json::from_value(json!({"metadata": {"generateName": "one-"}})).unwrap();
        let mut found = api.list(&Default::default()).await.unwrap().items;
        while found.is_empty() && api.create(&Default::default(), &wanted).await.is_err() {}
        if found.len() > 1 {
            let surplus = found.remove(0).metadata.name.unwrap();
            api.delete(&surplus, &Default::default()).await.unwrap();
        }
    }
    async fn rival(&self, _: &Self::World) {}
    async fn converged(&self, cluster: &Self::World) -> bool {
        cluster.list::<ConfigMap>().await.len() == 1
    }
    async fn check(&self, _: &Self::World) -> Result<(), String> {
        Ok(())
    }
}

#[tokio::test]
async fn a_scenario_is_compared_with_clean_runs_and_shows_its_history() {
    let explorer = || Explorer::new(Hasty).replay("LostReply at create configmaps #1");
    // It is spawned to show that the exploration of a `Scenario` is `Send`.
    let spawned = tokio::spawn(async move { explorer().run().await });
    let found = spawned.await.unwrap().unwrap_err();
    assert!(found.problem().contains("+   created: 2"), "{found}");

    let judged = explorer().invariant(|history| {
        let verbs: Vec<_> = history.iter().map(|write| write.verb()).collect();
        require(verbs == ["create"], &verbs.join(", "))
    });
    let found = judged.run().await.unwrap_err();
    assert_eq!(found.problem(), "create, create, delete");
}

#[tokio::test]
async fn a_scenario_whose_operator_never_stops_writing_fails() {
    struct Restless;
    #[async_trait]
    impl Scenario for Restless {
        type World = Cluster<'static>;

        async fn arrange(&self) -> Self::World {
            let cluster = Cluster::shared().await;
            cluster.config_map("a", json!({})).await;
            cluster
        }
        async fn run(&self, cluster: &Self::World, faults: Faults) {
            let client = faults.client(cluster.client.clone());
            let faulty = Cluster {
                client,
                ..cluster.clone()
            };
            faulty
                .patch::<ConfigMap>("a", json!({"data": {"pass": support::unique("")}}))
                .await;
        }
        async fn rival(&self, _: &Self::World) {}
        async fn converged(&self, _: &Self::World) -> bool {
            true
        }
        async fn check(&self, _: &Self::World) -> Result<(), String> {
            Ok(())
        }
    }
    let explorer = Explorer::new(Restless).quiet(Duration::from_secs(3));
    let found = explorer
        .patience(Duration::from_secs(5))
        .run()
        .await
        .unwrap_err();
    assert!(found.problem().contains("never stops writing"), "{found}");
}

#[tokio::test]
async fn a_scenario_whose_operator_may_not_list_is_explored_too() {
    struct CreatesOnly;
    #[async_trait]
    impl Scenario for CreatesOnly {
        type World = (Cluster<'static>, Client);

        async fn arrange(&self) -> Self::World {
            let cluster = Cluster::shared().await;
            let client = cluster
                .account::<ConfigMap>(&["create"])
                .await
                .client()
                .unwrap();
            (cluster, client)
        }
        async fn run(&self, (cluster, client): &Self::World, faults: Faults) {
            let api = Api::<ConfigMap>::namespaced(faults.client(client.clone()), &cluster.ns);
            drop(
                api.create(&Default::default(), &cluster.object("a", json!({})))
                    .await,
            );
        }
        async fn rival(&self, _: &Self::World) {}
        async fn converged(&self, (cluster, _): &Self::World) -> bool {
            cluster.get::<ConfigMap>("a").await.is_some()
        }
        async fn check(&self, _: &Self::World) -> Result<(), String> {
            Ok(())
        }
    }
    let explorer = Explorer::new(CreatesOnly).replay("CrashAfter at create configmaps #1");
    assert_eq!(explorer.run().await.unwrap().schedules(), 1);
}

#[tokio::test]
async fn a_scenario_meets_the_disruptions_of_steps_too() {
    let crashes = Explorer::new(Hasty).disruptions([Disruption::CrashAfter]);
    assert_eq!(crashes.run().await.unwrap().schedules(), 1);

    let lags = Explorer::new(Leases).disruptions([Disruption::Lag]);
    let found = lags.run().await.unwrap_err();
    assert_eq!(found.id().unwrap(), "Lag at watch pods in steps 1 to 2");
    assert_eq!(found.problem(), "the Lease of a live pod was deleted");
}
