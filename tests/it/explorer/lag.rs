//! While a watch lags, no state tells the explorer that a step's work is done. The next step must
//! still not race the operator, or a sound operator would fail now and then.

use std::{cell::Cell, collections::BTreeSet, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Secret, ServiceAccount};
use kube::{
    Api, Client, ResourceExt,
    runtime::{reflector, watcher},
};
use kube_steady::{
    async_trait,
    testing::{Disruption, Explorer, Faults, Scenario, Steps},
};
use parking_lot::Mutex;
use serde_json::json;
use support::{
    cluster::{Cluster, Kind, plane_for_steps},
    eventually,
};
use tokio::time::sleep;

fn config_map(name: &str) -> String {
    format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\n")
}

/// Gives the explorer a watch that can lag.
async fn watch<K: Kind + Send + 'static>(api: &Api<K>) {
    let events = watcher(api.clone(), Default::default());
    events.for_each(async |_| {}).await;
}

#[tokio::test]
async fn the_next_step_waits_for_the_retry_of_a_request_that_failed() {
    const RETRY_DELAY: Duration = Duration::from_millis(1500);
    // The operator creates a Secret, provided that the ConfigMap is still there.
    let operator = async |client: Client, _| {
        let config_maps = Api::<ConfigMap>::default_namespaced(client.clone());
        let secrets = Api::<Secret>::default_namespaced(client);
        let secret = serde_json::from_value(json!({"metadata": {"name": "a"}})).unwrap();
        let work = async {
            while config_maps.get("a").await.is_ok()
                && secrets.create(&Default::default(), &secret).await.is_err()
            {
                sleep(RETRY_DELAY).await;
            }
        };
        tokio::join!(watch(&config_maps), work);
    };
    let steps = Steps::new(plane_for_steps().await, operator)
        .apply(config_map("a"))
        .delete(config_map("a"));
    let id = "ServerError at create secrets #1 in step 1 + Lag at watch configmaps in steps 1 to 2";
    let explorer = Explorer::new(steps).quiet(2 * RETRY_DELAY).replay(id);
    assert_eq!(explorer.run().await.unwrap().schedules(), 1);
}

#[tokio::test]
async fn a_timer_of_the_operator_sends_no_request_in_the_middle_of_a_step() {
    // The numbers of ConfigMaps that the latest run has listed.
    let counts = Mutex::new(BTreeSet::new());
    let operator = async |client: Client, _| {
        counts.lock().clear();
        let config_maps = Api::<ConfigMap>::default_namespaced(client);
        let poll = async {
            while let Ok(list) = config_maps.list_metadata(&Default::default()).await {
                counts.lock().insert(list.items.len());
                sleep(Duration::from_millis(300)).await;
            }
        };
        tokio::join!(watch(&config_maps), poll);
    };
    let many = Vec::from_iter((0..200).map(|number| config_map(&format!("b{number}"))));
    let steps = Steps::new(plane_for_steps().await, operator)
        .apply(config_map("a"))
        .apply(many.join("---\n"));
    let explorer = Explorer::new(steps).replay("Coalesce at watch configmaps in steps 1 to 2");
    explorer.run().await.unwrap();
    assert_eq!(*counts.lock(), BTreeSet::from([1, 201]));
}

#[tokio::test]
async fn a_claim_that_is_deleted_just_before_a_step_is_not_lost_when_that_step_wants_a_new_one() {
    // The operator keeps a claim while the ConfigMap exists. After the two clean runs, the operator
    // waits for longer than the quiet period before it deletes the claim.
    let runs = Cell::new(0);
    let operator = async |client: Client, _| {
        let is_clean_run = runs.replace(runs.get() + 1) < 2;
        let config_maps = Api::<ConfigMap>::default_namespaced(client.clone());
        let claims = Api::<PersistentVolumeClaim>::default_namespaced(client.clone());
        let size = json!({"requests": {"storage": "1Gi"}});
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": size});
        let claim = json!({"metadata": {"name": "a"}, "spec": spec});
        let claim = serde_json::from_value(claim).unwrap();
        let is_wanted = async || config_maps.get_opt("a").await.unwrap().is_some();
        let is_terminating = async || {
            let claim = claims.get_opt("a").await.unwrap();
            claim.is_some_and(|it| it.metadata.deletion_timestamp.is_some())
        };
        let work = watcher(config_maps.clone(), Default::default()).for_each(async |_| {
            eventually("no claim is terminating", async || !is_terminating().await).await;
            if !is_clean_run && !is_wanted().await {
                sleep(Duration::from_millis(1500)).await;
            }
            match is_wanted().await {
                true => drop(claims.create(&Default::default(), &claim).await),
                false => drop(claims.delete("a", &Default::default()).await),
            }
        });
        let secrets = Api::<Secret>::default_namespaced(client);
        tokio::join!(watch(&secrets), work);
    };
    // The explorer reads each object of a step before it applies the step. The last step has 600
    // documents, so that the operator's delete lands during those reads.
    let steps = Steps::new(plane_for_steps().await, operator)
        .apply(config_map("a"))
        .apply("{apiVersion: v1, kind: Secret, metadata: {name: late}}")
        .delete(config_map("a"))
        .apply(vec![config_map("a"); 600].join("---\n"));
    let explorer = Explorer::new(steps).replay("Lag at watch secrets in steps 2 to 4");
    assert_eq!(explorer.run().await.unwrap().schedules(), 1);
}

/// An operator that creates a Secret once a live read finds the ConfigMap `b`, and deletes that Secret
/// if its cache has no `b`.
async fn trusts_its_cache_on_a_timer(client: Client, namespace: String) {
    let config_maps = Api::<ConfigMap>::namespaced(client.clone(), &namespace);
    let secrets = Api::<Secret>::namespaced(client, &namespace);
    let secret = serde_json::from_value(json!({"metadata": {"name": "a"}})).unwrap();
    let (cache, writer) = reflector::store();
    let events = reflector(writer, watcher(config_maps.clone(), Default::default()));
    let work = async {
        loop {
            sleep(Duration::from_millis(1200)).await;
            if config_maps.get("b").await.is_ok() {
                drop(secrets.create(&Default::default(), &secret).await);
                if cache.find(|it| it.name_any() == "b").is_none() {
                    drop(secrets.delete("a", &Default::default()).await);
                }
            }
        }
    };
    tokio::join!(events.for_each(async |_| {}), work);
}

#[tokio::test]
async fn a_lag_lasts_until_a_timer_has_acted_on_the_stale_cache() {
    let steps = Steps::new(plane_for_steps().await, trusts_its_cache_on_a_timer)
        .apply(config_map("a"))
        .apply(config_map("b"));
    let explorer = Explorer::new(steps).quiet(Duration::from_secs(2));
    let explorer = explorer.replay("Lag at watch configmaps in steps 2 to 2");
    let found = explorer.run().await.unwrap_err();
    assert!(found.problem().contains("secrets a"), "{found}");
    assert!(found.id().is_some(), "{found}");
}

/// The rival makes the ConfigMap `b`.
struct LateConfigMap;

#[async_trait]
impl Scenario for LateConfigMap {
    type World = Cluster<'static>;

    async fn arrange(&self) -> Self::World {
        Cluster::on(plane_for_steps().await).await
    }

    async fn run(&self, world: &Self::World, faults: Faults) {
        trusts_its_cache_on_a_timer(faults.client(world.client.clone()), world.ns.clone()).await;
    }

    async fn rival(&self, world: &Self::World) {
        world.config_map("b", json!({})).await;
    }

    async fn converged(&self, _: &Self::World) -> bool {
        true
    }

    async fn check(&self, _: &Self::World) -> Result<(), String> {
        Ok(())
    }
}

#[tokio::test]
async fn a_lag_in_a_scenario_also_lasts_until_a_timer_has_acted() {
    let explorer = Explorer::new(LateConfigMap)
        .quiet(Duration::from_secs(2))
        .disruptions([Disruption::Lag])
        .invariant(
            |writes| match writes.iter().any(|it| it.verb() == "delete") {
                true => Err("the Secret was deleted".into()),
                false => Ok(()),
            },
        );
    let found = explorer.run().await.unwrap_err();
    assert_eq!(found.problem(), "the Secret was deleted");
}

#[tokio::test]
async fn the_next_step_waits_for_a_delete_that_follows_its_live_read_after_a_pause() {
    // The operator keeps a Secret while the ConfigMap exists. Only its watch of service accounts lags.
    let operator = async |client: Client, _| {
        let config_maps = Api::<ConfigMap>::default_namespaced(client.clone());
        let secrets = Api::<Secret>::default_namespaced(client.clone());
        let secret = serde_json::from_value(json!({"metadata": {"name": "a"}})).unwrap();
        let work = watcher(config_maps.clone(), Default::default()).for_each(async |_| {
            if config_maps.get("a").await.is_ok() {
                drop(secrets.create(&Default::default(), &secret).await);
            } else {
                sleep(Duration::from_millis(700)).await;
                drop(secrets.delete("a", &Default::default()).await);
            }
        });
        let accounts = Api::<ServiceAccount>::default_namespaced(client);
        tokio::join!(watch(&accounts), work);
    };
    let steps = Steps::new(plane_for_steps().await, operator)
        .apply(config_map("a"))
        .apply("{apiVersion: v1, kind: ServiceAccount, metadata: {name: late}}")
        .delete(config_map("a"))
        .apply(config_map("a"));
    let explorer = Explorer::new(steps).quiet(Duration::from_secs(2));
    let explorer = explorer.replay("Lag at watch serviceaccounts in steps 2 to 4");
    assert_eq!(explorer.run().await.unwrap().schedules(), 1);
}
