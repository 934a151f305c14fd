//! Passes of `Children` for one parent, with no driver.

use std::time::Duration;

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Pod, Secret},
};
use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::reflector::ObjectRef,
};
use kube_steady::{
    Cache, ReadinessGate, Reason, Report, Result,
    children::{Child, ChildSet, Children, Kind},
    testing::Fault,
    write::{Barrier, StatusWriter},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use support::{apps::App, unique};

use super::{
    Inside,
    passes::{LONG, measure},
};
use crate::meter::Reading;

const ROUND_TRIP: Duration = Duration::from_millis(5);

struct Family {
    barrier: Barrier,
    children: Children<App>,
    parent: App,
    namespace: String,
}

pub async fn obey(inside: &Inside, verb: &str, size: usize) -> Reading {
    let family = Family::start(inside).await;
    let maps = |count| {
        (0..count).map(|n| {
            object::<ConfigMap>(
                json!({"metadata": {"name": format!("{}-{n}", family.parent.name_any())}}),
            )
        })
    };
    match verb {
        "side-by-side" => {
            let status = StatusWriter::<App>::new(&family.barrier);
            let desired = || ChildSet::new().with_all(maps(size));
            // This opens the connections that an operator has once it has been running.
            futures::future::join_all((0..size).map(|_| inside.client.apiserver_version())).await;
            let _network = inside.faults.inject(Fault::Delay(ROUND_TRIP), |_| true);
            measure(inside, async {
                let outcome = family.pass(desired()).await;
                status
                    .record(&family.parent, "Reconciled", &outcome)
                    .await
                    .unwrap();
                outcome.unwrap()
            })
            .await
        }
        "one-by-one" => {
            let (api, params) = (
                Api::<ConfigMap>::namespaced(inside.client.clone(), &family.namespace),
                PatchParams::apply("stock").force(),
            );
            let _network = inside.faults.inject(Fault::Delay(ROUND_TRIP), |_| true);
            measure(inside, async {
                for mut map in maps(size) {
                    map.owner_references_mut()
                        .extend(family.parent.controller_owner_ref(&()));
                    api.patch(&map.name_any(), &params, &Patch::Apply(&map))
                        .await
                        .unwrap();
                }
                let status = Patch::Merge(json!({"status": {"observedGeneration": 1}}));
                let apps = Api::<App>::namespaced(inside.client.clone(), &family.namespace);
                apps.patch_status(&family.parent.name_any(), &Default::default(), &status)
                    .await
                    .unwrap()
            })
            .await
        }
        "replicas" => {
            measure(
                inside,
                family.converge(|| ChildSet::new().replicas(worker("1"), size)),
            )
            .await
        }
        "recreate" => {
            family
                .converge(|| ChildSet::new().replicas(worker("1"), size))
                .await;
            measure(
                inside,
                family.converge(|| ChildSet::new().replicas(worker("2"), size)),
            )
            .await
        }
        "variables" => {
            let desired = || ChildSet::new().with(deployment(&family.parent.name_any(), size));
            drop(family.pass(desired()).await.unwrap());
            family.barrier.caught_up().await.unwrap();
            measure(inside, family.converge(desired)).await
        }
        "lost-create" => {
            let desired = |count| {
                ChildSet::new().replicas(
                    object::<ConfigMap>(json!({"metadata": {"generateName": "replica-"}})),
                    count,
                )
            };
            family.converge(|| desired(1)).await;
            let _fault = inside
                .faults
                .inject_once(Fault::Status(500), |it| it.verb() == "create");
            measure(inside, async {
                family.pass(desired(2)).await.unwrap_err();
                family.converge(|| desired(2)).await;
            })
            .await
        }
        _ => family.prune(inside, verb, size).await,
    }
}

impl Family {
    async fn start(inside: &Inside) -> Self {
        let namespace = inside.setup["namespace"].as_str().unwrap().to_owned();
        let app = object(json!({"metadata": {"name": unique("app")}, "spec": {"image": "app"}}));
        let parent = Api::namespaced(inside.client.clone(), &namespace)
            .create(&Default::default(), &app)
            .await
            .unwrap();
        let barrier = Barrier::new(inside.client.clone());
        let children = Children::builder(&barrier, unique("bench"))
            .namespaces([&namespace])
            .kind::<ConfigMap>()
            .kind::<Deployment>();
        let children = children.kind_with(Kind::of::<Pod>().recreate(true)).start();
        children.ready(LONG).await.unwrap();
        Self {
            barrier,
            children,
            parent,
            namespace,
        }
    }

    async fn pass(&self, desired: ChildSet) -> Result<Report> {
        self.barrier
            .scope(self.children.reconcile(&self.parent, desired))
            .await
    }

    async fn converge(&self, desired: impl Fn() -> ChildSet) {
        while self.pass(desired()).await.unwrap().changed() > 0 {}
    }

    /// Prunes one ConfigMap, after the reconcile has read `size` Secrets one by one, or as a list.
    async fn prune(&self, inside: &Inside, verb: &str, size: usize) -> Reading {
        let secrets = Cache::<Secret>::builder(&self.barrier)
            .namespaces([&self.namespace])
            .start();
        secrets.ready(LONG).await.unwrap();
        let map: ConfigMap = object(json!({"metadata": {"name": self.parent.name_any()}}));
        self.converge(|| ChildSet::new().with(map.clone())).await;
        let reconcile = async {
            match verb {
                "prune-after-list" => assert_eq!(secrets.list()?.len(), size),
                _ => (0..size).try_for_each(|n| {
                    secrets
                        .get(&ObjectRef::new(&format!("other-{n}")).within(&self.namespace))
                        .map(drop)
                })?,
            }
            self.children.reconcile(&self.parent, ChildSet::new()).await
        };
        measure(inside, async {
            assert_eq!(
                self.barrier
                    .scope(reconcile)
                    .await
                    .unwrap()
                    .count(Reason::Removed),
                1
            )
        })
        .await
    }
}

fn object<K: DeserializeOwned>(json: Value) -> K {
    serde_json::from_value(json).unwrap()
}

/// There is no kubelet, so a worker is ready once it exists.
fn worker(version: &str) -> Child {
    let container = json!({"name": "worker", "image": "worker", "args": [version]});
    let pod: Pod = object(
        json!({"metadata": {"generateName": "worker-"}, "spec": {"containers": [container]}}),
    );
    Child::from(pod).ready_when(|_: &serde::de::IgnoredAny| true)
}

fn deployment(name: &str, variables: usize) -> Deployment {
    let env = Vec::from_iter(
        (0..variables).map(|n| json!({"name": format!("VARIABLE_{n}"), "value": "value"})),
    );
    let labels = json!({"app": name});
    object(json!({
        "metadata": {"name": name},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "app", "image": "app", "env": env}]}},
        },
    }))
}
