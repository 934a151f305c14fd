//! Harm that is found with no invariant, on workloads that roll out; and drift.

use std::{future::pending, time::Duration};

use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    core::v1::{ConfigMap, PersistentVolumeClaim},
};
use kube::{Api, Client, CustomResourceExt, api::Patch, runtime::wait::await_condition};
use kube_steady::testing::{ControlPlane, Disruption, Explorer, Steps};
use serde_json::{Value, json};
use support::{LONG, cluster::Kind};

use super::store::{self, Store};

const WEB: &str = "
{apiVersion: v1, kind: ConfigMap, metadata: {name: old}, data: {mode: a, spare: b}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: new}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      containers:
        - name: web
          image: web
          env: [{name: MODE, valueFrom: {configMapKeyRef: {name: old, key: mode}}}]";

const DB: &str = "
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  replicas: 2
  serviceName: db
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec: {containers: [{name: db, image: db}]}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}";

const HARMLESS: &str = "the clean run did no harm";

async fn plane() -> &'static ControlPlane {
    ControlPlane::shared_with_nodes().await.unwrap()
}

const GO: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: go}}";

/// Step 1 applies `yaml`. In step 2 the operator calls `act`. The first clean run always fails.
async fn acting(yaml: &str, act: impl AsyncFn(Client) + 'static) -> Explorer<Steps<'static>> {
    failing(steps_of(yaml, act).await.apply(GO))
}

fn failing(steps: Steps<'_>) -> Explorer<Steps<'_>> {
    Explorer::new(steps)
        .patience(LONG)
        .invariant(|_| Err(HARMLESS.into()))
}

/// One step, which applies `yaml`. The operator calls `act` once a later step has applied [`GO`].
async fn steps_of(yaml: &str, act: impl AsyncFn(Client) + 'static) -> Steps<'static> {
    let operator = async move |client: Client, _| {
        let maps = Api::<ConfigMap>::default_namespaced(client.clone());
        await_condition(maps, "go", |it: Option<&ConfigMap>| it.is_some())
            .await
            .unwrap();
        act(client).await;
        pending().await
    };
    Steps::new(plane().await, operator).apply(yaml)
}

async fn problem(explorer: Explorer<Steps<'_>>) -> String {
    let found = explorer.run().await.unwrap_err();
    assert_eq!(found.id(), None);
    found.problem().to_owned()
}

async fn delete<K: Kind>(client: &Client, name: &str) {
    let api = Api::<K>::default_namespaced(client.clone());
    api.delete(name, &Default::default()).await.unwrap();
}

async fn patch<K: Kind>(client: &Client, name: &str, patch: Value) {
    let api = Api::<K>::default_namespaced(client.clone());
    api.patch(name, &Default::default(), &Patch::Merge(patch))
        .await
        .unwrap();
}

#[tokio::test]
async fn a_config_map_that_goes_before_its_rollout_is_harm_unless_it_is_expendable() {
    let act = async |client: Client| {
        delete::<ConfigMap>(&client, "old").await;
        let spec = json!({"containers": [{"name": "web", "image": "web"}]});
        patch::<Deployment>(
            &client,
            "web",
            json!({"spec": {"template": {"spec": spec}}}),
        )
        .await;
    };
    let expected = "the operator removed what a running pod needed, in step 2:
    configmaps old in $NAMESPACE, which the pod web-* needed";
    assert_eq!(problem(acting(WEB, act).await).await, expected);
    assert_eq!(
        problem(acting(WEB, act).await.expendable("configmaps ol*")).await,
        HARMLESS
    );
}

#[tokio::test]
async fn a_config_map_that_goes_after_a_pause_is_harm_however_fast_the_rollout_is() {
    let act = async |client: Client| {
        let spec = json!({"containers": [{"name": "web", "image": "web"}]});
        patch::<Deployment>(
            &client,
            "web",
            json!({"spec": {"template": {"spec": spec}}}),
        )
        .await;
        // This is the bug: the operator guesses how long a rollout takes.
        tokio::time::sleep(Duration::from_secs(2)).await;
        delete::<ConfigMap>(&client, "old").await;
    };
    let explorer = Explorer::new(steps_of(WEB, act).await.apply(GO)).quiet(Duration::from_secs(3));
    let problem = problem(explorer.patience(LONG).disruptions([Disruption::Lag])).await;
    assert!(
        problem.starts_with("the operator removed what a running pod needed"),
        "{problem}"
    );
}

#[tokio::test]
async fn only_the_removal_of_a_key_that_a_pod_reads_is_harm() {
    let act = async |client: Client| {
        for key in ["spare", "mode"] {
            patch::<ConfigMap>(&client, "old", json!({"data": {key: null}})).await;
        }
        delete::<ConfigMap>(&client, "new").await;
    };
    let expected = "the operator removed what a running pod needed, in step 2:
    the key \"mode\" of configmaps old in $NAMESPACE, which the pod web-* needed";
    assert_eq!(problem(acting(WEB, act).await).await, expected);
}

#[tokio::test]
async fn a_teardown_and_a_scale_down_are_no_harm() {
    let act = async |client: Client| {
        delete::<ConfigMap>(&client, "old").await;
        delete::<Deployment>(&client, "web").await;
        patch::<StatefulSet>(&client, "db", json!({"spec": {"replicas": 1}})).await;
        delete::<PersistentVolumeClaim>(&client, "data-db-1").await;
    };
    assert_eq!(
        problem(acting(&format!("{WEB}\n---{DB}"), act).await).await,
        HARMLESS
    );
}

#[tokio::test]
async fn claims_that_go_with_a_recreated_stateful_set_are_harm() {
    let act = async |client: Client| {
        let sets = Api::<StatefulSet>::default_namespaced(client.clone());
        let mut again = sets.get("db").await.unwrap();
        again.metadata = Default::default();
        again.metadata.name = Some("db".into());
        delete::<StatefulSet>(&client, "db").await;
        sets.create(&Default::default(), &again).await.unwrap();
    };
    // The delete of another workload excuses nothing.
    let other = DB.replace("db", "other");
    let steps = steps_of(&format!("{DB}\n---{other}"), act).await;
    let problem = problem(failing(steps.delete(other).apply(GO))).await;
    let expected = "a claim was lost while its parent lived on, in step 3:
    persistentvolumeclaims data-db-0 in $NAMESPACE";
    assert!(problem.starts_with(expected), "{problem}");
}

#[tokio::test]
async fn an_edit_that_is_never_undone_is_found() {
    /// Creates a ConfigMap if there is none.
    async fn operator(client: Client, _: String) {
        let child = json!({"metadata": {"name": "child"}, "data": {"mode": "a"}});
        let maps = Api::<ConfigMap>::default_namespaced(client);
        drop(
            maps.create(&Default::default(), &serde_json::from_value(child).unwrap())
                .await,
        );
    }
    let steps = Steps::new(plane().await, operator)
        .apply("{apiVersion: v1, kind: Secret, metadata: {name: a}}");
    let explorer = Explorer::new(steps).disruptions([Disruption::Edit]);
    let found = explorer
        .patience(Duration::from_secs(6))
        .run()
        .await
        .unwrap_err();
    assert_eq!(found.id().unwrap(), "Edit at configmaps child in step 1");
    assert!(
        found.problem().ends_with("+   data.mode: \"a-edited\""),
        "{found}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_on_this_crate_does_none_of_that_harm() {
    const SECRET: &str = "{apiVersion: v1, kind: Secret, metadata: {name: ann}}";
    let store = |spec| {
        format!(
            "{{apiVersion: harm.example.com/v1, kind: Store, metadata: {{name: shop}}, spec: \
             {spec}}}"
        )
    };
    let plane = plane().await;
    plane.apply(&json!(Store::crd()).to_string()).await.unwrap();
    let explorer = || {
        let steps = Steps::new(plane, store::run)
            .apply(format!(
                "{}\n---\n{SECRET}",
                store("{config: a, service: a}")
            ))
            .apply(store("{config: b, service: b}"));
        Explorer::new(steps.delete(SECRET).apply(SECRET)).patience(LONG)
    };
    explorer()
        .replay("Lag at watch secrets in steps 3 to 4")
        .run()
        .await
        .unwrap();
    let edits = explorer().disruptions([Disruption::Edit]).run().await;
    assert_eq!(edits.unwrap().schedules(), 6);
}
