//! Who holds a key, by the cache and live.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
    batch::v1::{CronJob, Job},
    core::v1::{ReplicationController, Secret},
};
use kube::api::Patch;
use kube_steady::projection::{KeySource, KeyUsage, not_mounting};

use super::*;
use support::cluster::pod_spec;

/// Who uses which key, once the cache agrees with a live read.
async fn holders<K: Projectable>(cluster: &Cluster<'_>) -> Vec<String> {
    let (usage, source) = (
        usage(&cluster.client, cluster).await,
        KeySource::new::<K>(&cluster.ns, NAME).unwrap(),
    );
    let sorted = |mut uses: Vec<_>| {
        uses.sort();
        uses
    };
    eventually("the cache agrees", async || {
        sorted(usage.cached(&source).unwrap()) == sorted(usage.live(&source).await.unwrap())
    })
    .await;
    sorted(usage.live(&source).await.unwrap())
        .iter()
        .map(|it| format!("{} {}", it.holder(), it.key()))
        .collect()
}

/// A pod for each way to refer to a key, named as the key is. `files` and `env` say how to name the kind.
async fn every_way(cluster: &Cluster<'_>, files: &str, env: &str) {
    let source = |key: &str, optional: bool, field: &str| json!({files: {field: NAME, "optional": optional, "items": [{"key": key, "path": "file"}]}});
    let field = if files == "secret" {
        "secretName"
    } else {
        "name"
    };
    let volume = |mut volume: Value, sub_path: &str| {
        volume["name"] = "v".into();
        json!({"volumes": [volume], "containers": [{"volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": sub_path}]}]})
    };
    let variable = |key: &str, optional: bool| json!([{"name": "X", "valueFrom": {format!("{env}KeyRef"): {"name": NAME, "key": key, "optional": optional}}}]);
    let mut unmounted = volume(source("unmounted", false, field), "");
    unmounted["containers"] = Value::Null;
    for (name, spec) in [
        ("item", volume(source("item", false, field), "")),
        (
            "projected",
            volume(
                json!({"projected": {"sources": [source("projected", false, "name")]}}),
                "",
            ),
        ),
        (
            "sub-path",
            volume(json!({files: {field: NAME}}), "sub-path"),
        ),
        (
            "optional-sub-path",
            volume(source("optional-sub-path", true, field), "file"),
        ),
        (
            "env",
            json!({"containers": [{"env": variable("env", false)}]}),
        ),
        (
            "init",
            json!({"initContainers": [{"name": "init", "image": "app", "env": variable("init", false)}]}),
        ),
        ("optional", volume(source("optional", true, field), "")),
        ("whole", volume(json!({files: {field: NAME}}), "")),
        (
            "optional-env",
            json!({"containers": [{"env": variable("optional-env", true)}]}),
        ),
        (
            "env-from",
            json!({"containers": [{"envFrom": [{format!("{env}Ref"): {"name": NAME}}]}]}),
        ),
        ("unmounted", unmounted),
        ("succeeded", volume(source("succeeded", false, field), "")),
        ("failed", volume(source("failed", false, field), "")),
        ("ephemeral", json!({})),
    ] {
        cluster.pod_with(name, json!({"spec": spec})).await;
    }
    cluster
        .set_pod_status("succeeded", json!({"phase": "Succeeded"}))
        .await
        .unwrap();
    cluster
        .set_pod_status("failed", json!({"phase": "Failed"}))
        .await
        .unwrap();
    let debug = json!({"spec": {"ephemeralContainers": [{"name": "debug", "image": "app", "env": variable("ephemeral", false)}]}});
    cluster
        .api::<Pod>()
        .patch_ephemeral_containers("ephemeral", &Default::default(), &Patch::Strategic(debug))
        .await
        .unwrap();
}

const HELD: [&str; 7] = [
    "env",
    "ephemeral",
    "init",
    "item",
    "optional-sub-path",
    "projected",
    "sub-path",
];
const FREE: [&str; 7] = [
    "optional",
    "whole",
    "optional-env",
    "env-from",
    "unmounted",
    "succeeded",
    "failed",
];

#[tokio::test]
async fn a_config_map_key_stays_exactly_where_its_loss_would_break_a_pod() {
    let cluster = Cluster::shared().await;
    every_way(&cluster, "configMap", "configMap").await;
    cluster
        .pod_with(
            "of-another-map",
            json!({"spec": mounting("another", &["whole"])}),
        )
        .await;
    assert_eq!(
        holders::<ConfigMap>(&cluster).await,
        HELD.map(|name| format!("Pod/{name} {name}"))
    );
    assert!(holders::<Secret>(&cluster).await.is_empty());

    let projector = eager(&cluster.client, &cluster).await;
    drop(
        projector
            .reconcile(wanted(&cluster, &[HELD, FREE].concat()))
            .await
            .unwrap(),
    );
    let report = projector.reconcile(wanted(&cluster, &[])).await.unwrap();
    assert_eq!(
        (keys(&cluster).await, detail(&report, "item")),
        (HELD.map(String::from).into(), "held by Pod/item")
    );

    let pods = cluster.list::<Pod>().await;
    let behind = not_mounting::<ConfigMap>(&pods, NAME, "item");
    let mounting: Vec<_> = pods
        .iter()
        .filter(|pod| !behind.contains(pod))
        .map(|pod| pod.metadata.name.as_deref().unwrap())
        .collect();
    assert_eq!(mounting, ["item", "whole"]);
}

#[tokio::test]
async fn so_does_a_secrets_key_and_no_value_is_ever_shown() {
    let (logs, _capturing) = support::logs::Logs::capture("trace");
    let cluster = Cluster::shared().await;
    every_way(&cluster, "secret", "secret").await;
    let secret = |keys: &[&str]| -> Secret {
        cluster.object(NAME, json!({"stringData": serde_json::Map::from_iter(keys.iter().map(|key| (key.to_string(), "hunter2".into())))}))
    };
    let projector = eager(&cluster.client, &cluster).await;
    let desired = Desired::new(secret(&[HELD, FREE].concat())).fallback("x", "hunter2");
    let mut shown = format!(
        "{desired:?} {projector:?} {:?}",
        projector.reconcile(desired.clone()).await.unwrap()
    );
    assert_eq!(projector.reconcile(desired).await.unwrap().changed(), 0);
    shown += &format!(
        "{:?} {}",
        projector.reconcile(secret(&[])).await.unwrap(),
        logs.text()
    );

    let stored = cluster.get::<Secret>(NAME).await.unwrap();
    let data = stored.data.as_ref().unwrap();
    assert!(data.keys().eq(HELD) && data.values().all(|value| value.0 == b"hunter2"));
    shown += &format!("{:?}", stored.metadata);
    assert!(!shown.contains("hunter2") && !shown.contains("aHVudGVyMg"));
}

fn template(key: &str) -> Value {
    json!({"metadata": {"labels": {"app": key}}, "spec": mounting(NAME, &[key])})
}

fn workload(key: &str, mut spec: Value) -> Value {
    spec["template"] = template(key);
    spec["selector"] = json!({"matchLabels": {"app": key}});
    json!({"spec": spec})
}

fn job(key: &str) -> Value {
    let mut template = template(key);
    template["spec"]["restartPolicy"] = "Never".into();
    json!({"spec": {"template": template}})
}

#[tokio::test]
async fn every_kind_that_can_still_make_a_pod_holds_its_keys() {
    let cluster = Cluster::shared().await;
    cluster
        .create::<Deployment>("x", workload("scaled-to-zero", json!({"replicas": 0})))
        .await;
    cluster
        .create::<ReplicaSet>("x", workload("set", json!({"replicas": 1})))
        .await;
    cluster
        .create::<ReplicaSet>("old", workload("old", json!({"replicas": 0})))
        .await;
    cluster
        .create::<StatefulSet>("x", workload("stateful", json!({})))
        .await;
    cluster
        .create::<DaemonSet>("x", workload("daemon", json!({})))
        .await;
    cluster
        .create::<ReplicationController>(
            "x",
            json!({"spec": {"replicas": 0, "template": template("legacy")}}),
        )
        .await;
    cluster
        .create::<CronJob>(
            "x",
            json!({"spec": {"schedule": "0 0 * * *", "jobTemplate": job("cron")}}),
        )
        .await;
    // Kubernetes 1.30 refuses the first condition on a plain Job, and later versions demand it.
    let done = match &*cluster.client.apiserver_version().await.unwrap().minor {
        "30" => vec!["Complete"],
        _ => vec!["SuccessCriteriaMet", "Complete"],
    };
    for (name, conditions, status) in [
        ("running", vec!["Suspended", "Failed"], "False"),
        ("done", done, "True"),
        ("lost", vec!["FailureTarget", "Failed"], "True"),
    ] {
        cluster.create::<Job>(name, job(name)).await;
        let condition = |name| json!({"type": name, "status": status});
        let conditions: Vec<_> = conditions.into_iter().map(condition).collect();
        let time = "2026-01-01T00:00:00Z";
        let status = json!({"status": {"conditions": conditions, "startTime": time, "completionTime": (name == "done").then_some(time)}});
        cluster
            .api::<Job>()
            .patch_status(name, &Default::default(), &Patch::Merge(status))
            .await
            .unwrap();
    }
    let foreign = json!({"revision": 1, "data": {"spec": {"template": {"spec": {"volumes": "another controller's"}}}}});
    cluster
        .create::<k8s_openapi::api::apps::v1::ControllerRevision>("foreign", foreign)
        .await;

    let expected = [
        "CronJob/x cron",
        "DaemonSet/x daemon",
        "Deployment/x scaled-to-zero",
        "Job/running running",
        "ReplicaSet/x set",
        "ReplicationController/x legacy",
        "StatefulSet/x stateful",
    ];
    assert_eq!(holders::<ConfigMap>(&cluster).await, expected);
}

#[tokio::test]
async fn a_paused_deployment_a_partitioned_stateful_set_and_a_suspended_cron_job_each_hold_a_key() {
    let cluster = Cluster::with_controllers().await;
    let projector = eager(&cluster.client, &cluster).await;
    drop(
        projector
            .reconcile(wanted(
                &cluster,
                &["paused", "partitioned", "suspended", "free", "new"],
            ))
            .await
            .unwrap(),
    );
    cluster
        .create::<Deployment>("web", workload("paused", json!({"paused": true})))
        .await;
    cluster
        .create::<CronJob>(
            "backup",
            json!({"spec": {"schedule": "* * * * *", "suspend": true, "jobTemplate": job("suspended")}}),
        )
        .await;
    cluster
        .create::<StatefulSet>(
            "db",
            workload(
                "partitioned",
                json!({"updateStrategy": {"rollingUpdate": {"partition": 1}}}),
            ),
        )
        .await;
    eventually("its pod exists", async || {
        cluster.get::<Pod>("db-0").await.is_some()
    })
    .await;
    // The controller takes the newest revision for the current one, until the status names one.
    eventually("its status names the first revision", async || {
        let set = cluster.get::<StatefulSet>("db").await.unwrap();
        set.status.is_some_and(|it| it.current_revision.is_some())
    })
    .await;
    cluster
        .patch::<StatefulSet>(
            "db",
            json!({"spec": {"template": {"spec": mounting(NAME, &["new"])}}}),
        )
        .await;
    eventually("it has two revisions", async || {
        let status = cluster
            .get::<StatefulSet>("db")
            .await
            .unwrap()
            .status
            .unwrap();
        status.current_revision != status.update_revision
    })
    .await;
    // Now only the old revision knows the key: its pod has finished, and a finalizer stalls the next.
    cluster
        .patch::<Pod>(
            "db-0",
            json!({"metadata": {"finalizers": ["example.test/stall"]}}),
        )
        .await;
    cluster
        .set_pod_status("db-0", json!({"phase": "Failed"}))
        .await
        .unwrap();

    let report = eager(&cluster.client, &cluster)
        .await
        .reconcile(wanted(&cluster, &["new"]))
        .await
        .unwrap();
    assert_eq!(
        keys(&cluster).await,
        ["new", "partitioned", "paused", "suspended"]
    );
    assert_eq!(
        (detail(&report, "paused"), detail(&report, "suspended")),
        ("held by Deployment/web", "held by CronJob/backup")
    );
    assert!(
        detail(&report, "partitioned").starts_with("held by StatefulSet/db (revision db-"),
        "{report}"
    );
    assert!(
        holders::<ConfigMap>(&cluster)
            .await
            .iter()
            .any(|it| it.ends_with(") partitioned"))
    );

    cluster
        .patch::<Pod>("db-0", json!({"metadata": {"finalizers": null}}))
        .await;
    let needs_the_key = |pod: Pod| {
        pod.metadata.finalizers.is_none() && json!(pod.spec).to_string().contains("partitioned")
    };
    eventually(
        "the controller makes a pod from the old revision",
        async || cluster.get("db-0").await.is_some_and(needs_the_key),
    )
    .await;
}

#[tokio::test]
async fn reports_a_frozen_volume_and_thaws_it_with_a_fallback() {
    let cluster = Cluster::shared().await;
    cluster
        .pod_with("frozen", json!({"spec": mounting(NAME, &["a", "ca"])}))
        .await;
    let projector = eager(&cluster.client, &cluster).await;
    let report = projector.reconcile(wanted(&cluster, &["a"])).await.unwrap();
    assert_eq!(
        (subjects(&report, Reason::Missing), detail(&report, "ca")),
        (vec!["ca"], "required by Pod/frozen")
    );
    assert_eq!(report.condition("Projected", None, &[]).status, "False");

    let desired = || {
        Desired::new(wanted(&cluster, &["a"]))
            .fallback("ca", "value of ca")
            .fallback("unneeded", "x")
    };
    assert_eq!(
        subjects(
            &projector.reconcile(desired()).await.unwrap(),
            Reason::Restored
        ),
        ["ca"]
    );
    assert_eq!(keys(&cluster).await, ["a", "ca"]);
    cluster.delete::<Pod>("frozen").await;
    eventually("it goes after its last pod", async || {
        projector.reconcile(desired()).await.unwrap().changed() == 1
    })
    .await;
    assert_eq!(keys(&cluster).await, ["a"]);
}

#[tokio::test]
async fn binary_keys_are_kept_too_and_a_key_that_a_variable_reads_does_not_become_one() {
    let cluster = Cluster::shared().await;
    let projector = eager(&cluster.client, &cluster).await;
    let reconcile = async |fields| {
        projector
            .reconcile(cluster.object::<ConfigMap>(NAME, fields))
            .await
            .unwrap()
    };
    drop(
        reconcile(
            json!({"data": {"env": "text", "file": "text"}, "binaryData": {"blob": "/wA=", "free": "/wA="}}),
        )
        .await,
    );
    let mut spec = mounting(NAME, &["blob", "file"]);
    spec["containers"][0]["env"] =
        json!([{"name": "X", "valueFrom": {"configMapKeyRef": {"name": NAME, "key": "env"}}}]);
    cluster
        .pod_with("user", json!({"spec": pod_spec(spec)}))
        .await;

    drop(reconcile(json!({"binaryData": {"env": "AQ==", "file": "AQ=="}})).await);
    let stored = json!(cluster.get::<ConfigMap>(NAME).await);
    assert_eq!(
        (&stored["data"], &stored["binaryData"]),
        (
            &json!({"env": "text"}),
            &json!({"blob": "/wA=", "file": "AQ=="})
        )
    );
}

#[tokio::test]
async fn a_stateful_set_that_updates_on_delete_makes_no_pod_from_its_old_revision() {
    let cluster = Cluster::shared().await;
    for strategy in ["RollingUpdate", "OnDelete"] {
        let name = strategy.to_lowercase();
        cluster
            .create::<StatefulSet>(
                &name,
                workload("new", json!({"updateStrategy": {"type": strategy}})),
            )
            .await;
        let revision = json!({"revision": 1, "data": {"spec": {"template": template("old")}}});
        cluster
            .create::<k8s_openapi::api::apps::v1::ControllerRevision>(&name, revision)
            .await;
        let status = Patch::Merge(json!({"status": {"replicas": 0, "currentRevision": name}}));
        cluster
            .api::<StatefulSet>()
            .patch_status(&name, &Default::default(), &status)
            .await
            .unwrap();
    }
    let mut old = holders::<ConfigMap>(&cluster).await;
    old.retain(|it| it.ends_with(" old"));
    assert_eq!(
        old,
        ["StatefulSet/rollingupdate (revision rollingupdate) old"]
    );
}

#[tokio::test]
async fn usage_can_come_from_anywhere_and_can_hold_every_key() {
    use kube_steady::{
        Result,
        gate::Readiness,
        projection::{KeyUse, Need},
    };
    struct Templates(parking_lot::Mutex<Vec<KeyUse>>);
    impl ReadinessGate for Templates {
        fn readiness(&self) -> Readiness {
            Readiness::ready()
        }
    }
    #[kube_steady::async_trait]
    impl KeyUsage for Templates {
        async fn live(&self, source: &KeySource) -> Result<Vec<KeyUse>> {
            self.cached(source)
        }
        fn cached(&self, _: &KeySource) -> Result<Vec<KeyUse>> {
            Ok(self.0.lock().clone())
        }
    }
    let (cluster, usage) = (
        Cluster::shared().await,
        Templates(vec![KeyUse::new("Rollout/x", "*", Need::Volume)].into()),
    );
    let projector = Projector::new(cluster.client.clone(), "test", &usage).grace(Duration::ZERO);
    assert_eq!(
        projector.required_access(),
        [kube_steady::Access::to::<ConfigMap>([
            "get", "create", "update"
        ])]
    );
    drop(projector.reconcile(wanted(&cluster, &["a"])).await.unwrap());
    let held = projector.reconcile(wanted(&cluster, &[])).await.unwrap();
    assert_eq!(
        (held.entries().len(), detail(&held, "a")),
        (1, "held by Rollout/x")
    );
    let source = KeySource::new::<ConfigMap>(&cluster.ns, NAME).unwrap();
    let uses_by = |name, keys: &[&str]| {
        source.uses_by(
            "Rollout/y",
            &serde_json::from_value(mounting(name, keys)).unwrap(),
        )
    };
    *usage.0.lock() = uses_by(NAME, &["a"]);
    assert_eq!(
        detail(
            &projector.reconcile(wanted(&cluster, &[])).await.unwrap(),
            "a"
        ),
        "held by Rollout/y"
    );
    *usage.0.lock() = uses_by("another", &["a"]);
    assert_eq!(
        projector
            .reconcile(wanted(&cluster, &[]))
            .await
            .unwrap()
            .count(Reason::Removed),
        1
    );
}
