//! A control plane with nodes: the real kube-controller-manager, and the stand-in for kubelets.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::Job,
    core::v1::{
        ConfigMap, Node, PersistentVolume, PersistentVolumeClaim as Claim, Pod, Secret, Service,
        ServiceAccount,
    },
    discovery::v1::EndpointSlice,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use kube_steady::testing::{ControlPlane, PodBehavior};
use serde_json::{Value, json};
use support::{
    Cluster,
    cluster::{Kind, crd, mounting},
    each, eventually, soon, unique,
};

/// An object as JSON, or null if it does not exist.
async fn read<K: Kind>(cluster: &Cluster<'_>, name: &str) -> Value {
    json!(cluster.get::<K>(name).await)
}

/// Waits until the object has `value` at this JSON pointer, and returns the object.
async fn until<K: Kind>(cluster: &Cluster<'_>, name: &str, at: &str, value: Value) -> Value {
    eventually(&format!("{name} has {value} at {at}"), async || {
        read::<K>(cluster, name).await.pointer(at) == Some(&value)
    })
    .await;
    read::<K>(cluster, name).await
}

async fn until_gone<K: Kind>(cluster: &Cluster<'_>, name: &str) {
    let is_gone = async || cluster.get::<K>(name).await.is_none();
    eventually(&format!("{name} is gone"), is_gone).await;
}

/// Deletes with the default grace period, which only a kubelet can cut short.
async fn delete_gracefully<K: Kind>(cluster: &Cluster<'_>, name: &str) {
    let api = cluster.api::<K>();
    api.delete(name, &Default::default()).await.unwrap();
}

fn condition<'a>(object: &'a Value, type_: &str) -> &'a Value {
    let mut all = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    all.find(|it| it["type"] == type_).unwrap_or(&Value::Null)
}

/// A pod's phase, followed by `Ready` or by the reasons that its status gives.
fn summary(pod: &Value) -> String {
    let status = &pod["status"];
    let (waiting, scheduled) = (
        &status["containerStatuses"][0]["state"]["waiting"],
        condition(pod, "PodScheduled"),
    );
    let is_ready = condition(pod, "Ready")["status"] == "True";
    let words = [
        &status["phase"],
        &status["reason"],
        &scheduled["reason"],
        &waiting["reason"],
    ];
    let words = words.into_iter().filter_map(Value::as_str);
    let words: Vec<_> = words.chain(is_ready.then_some("Ready")).collect();
    words.join(" ")
}

const READY: &str = "Running Ready";
const UNSCHEDULABLE: &str = "Pending Unschedulable";
const CREATING: &str = "Pending ContainerCreating";
const MISCONFIGURED: &str = "Pending CreateContainerConfigError";
const CRASHING: &str = "Running CrashLoopBackOff";

async fn until_pod(cluster: &Cluster<'_>, name: &str, expected: &str) -> Value {
    eventually(&format!("{name} is {expected}"), async || {
        summary(&read::<Pod>(cluster, name).await) == expected
    })
    .await;
    read::<Pod>(cluster, name).await
}

/// Sets a pod's behavior, and returns its summary without any further wait.
async fn set(cluster: &Cluster<'_>, name: &str, behavior: PodBehavior) -> String {
    let set = cluster.plane.set_pod_behavior(&cluster.ns, name, behavior);
    set.await.unwrap();
    summary(&read::<Pod>(cluster, name).await)
}

/// The sorted images and summaries of the namespace's pods.
async fn pods(cluster: &Cluster<'_>) -> Vec<String> {
    let describe = |pod: &Pod| {
        let image = &json!(pod)["spec"]["containers"][0]["image"];
        format!("{}: {}", image.as_str().unwrap(), summary(&json!(pod)))
    };
    let mut pods: Vec<_> = cluster.list::<Pod>().await.iter().map(describe).collect();
    pods.sort();
    pods
}

async fn until_pods(cluster: &Cluster<'_>, expected: &[&str]) {
    let are_there = async || pods(cluster).await == expected;
    eventually(&format!("the pods are {expected:?}"), are_there).await;
}

fn running(image: &str) -> Value {
    json!({"containers": [{"name": "main", "image": image}]})
}

/// The fields of a Deployment, StatefulSet or DaemonSet, with `spec` completed.
fn workload(image: &str, mut spec: Value) -> Value {
    let labels = json!({"app": "web"});
    spec["selector"] = json!({"matchLabels": labels});
    spec["template"] = json!({"metadata": {"labels": labels}, "spec": running(image)});
    json!({"spec": spec})
}

async fn set_image<K: Kind>(cluster: &Cluster<'_>, image: &str) {
    let patch = json!({"spec": {"template": {"spec": running(image)}}});
    cluster.patch::<K>("web", patch).await;
}

fn claim(class: Option<&str>) -> Value {
    let resources = json!({"requests": {"storage": "1Gi"}});
    json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": resources, "storageClassName": class}})
}

fn using_claim(name: &str) -> Value {
    json!({"spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]}})
}

#[tokio::test]
async fn a_pod_is_bound_becomes_ready_and_terminates() {
    let cluster = Cluster::with_nodes().await;
    let init = json!([
        {"name": "init", "image": "app"},
        {"name": "sidecar", "image": "app", "restartPolicy": "Always"},
    ]);
    let metadata = json!({"finalizers": ["example.com/hold"]});
    let fields = json!({"metadata": metadata, "spec": {"initContainers": init}});
    cluster.pod_with("web", fields).await;
    let pod = until_pod(&cluster, "web", READY).await;
    assert_eq!(pod["spec"]["nodeName"], "node-1");
    let init = &pod["status"]["initContainerStatuses"];
    assert_eq!(init[0]["state"]["terminated"]["reason"], "Completed");
    assert!(init[1]["state"]["running"].is_object());

    delete_gracefully::<Pod>(&cluster, "web").await;
    let grace = "/metadata/deletionGracePeriodSeconds";
    let pod = until::<Pod>(&cluster, "web", grace, json!(0)).await;
    assert_eq!(summary(&pod), "Succeeded");
    let release = json!({"metadata": {"finalizers": null}});
    cluster.patch::<Pod>("web", release).await;
    until_gone::<Pod>(&cluster, "web").await;
}

#[tokio::test]
async fn a_pod_that_never_started_terminates_too() {
    let cluster = Cluster::with_nodes().await;
    let mut spec = mounting("absent", &[]);
    spec["initContainers"] = json!([{"name": "init", "image": "app"}]);
    spec["restartPolicy"] = "Never".into();
    cluster.pod_with("web", json!({"spec": spec})).await;
    until_pod(&cluster, "web", CREATING).await;
    delete_gracefully::<Pod>(&cluster, "web").await;
    until_gone::<Pod>(&cluster, "web").await;
}

#[tokio::test]
async fn an_image_or_an_annotation_in_yaml_decides_what_a_pod_does() {
    let cluster = Cluster::with_nodes().await;
    let cases = [
        ("app", "", "Always", READY),
        ("app", "", "OnFailure", "Succeeded"),
        ("app", "", "Never", "Succeeded"),
        ("kube-steady.test/run", "", "Never", READY),
        ("kube-steady.test/never-ready:v2", "", "Always", "Running"),
        ("kube-steady.test/fail", "", "Never", "Failed"),
        ("kube-steady.test/fail", "", "OnFailure", CRASHING),
        ("kube-steady.test/fail", "", "Always", CRASHING),
        ("kube-steady.test/succeed", "", "Always", CRASHING),
        ("kube-steady.test/evict", "", "Always", "Failed Evicted"),
        ("kube-steady.test/fail", "run", "Always", READY),
        ("app", "never-ready", "Never", "Running"),
        ("app", "explode", "Always", MISCONFIGURED),
    ];
    let check = async |(index, (image, behavior, policy, expected))| {
        let annotation = match behavior {
            "" => String::new(),
            _ => format!("kube-steady.test/behavior: {behavior}"),
        };
        let yaml = format!(
            "apiVersion: v1\nkind: Pod\nmetadata: {{name: p{index}, namespace: {}, annotations: \
             {{{annotation}}}}}\nspec: {{restartPolicy: {policy}, containers: [{{name: main, \
             image: '{image}'}}]}}",
            cluster.ns
        );
        cluster.plane.apply(&yaml).await.unwrap();
        until_pod(&cluster, &format!("p{index}"), expected).await
    };
    let pods = each(cases.into_iter().enumerate(), check).await;
    let mistyped = pods.last().unwrap()["status"].to_string();
    assert!(mistyped.contains("is not a pod behavior; use one of run,"));
}

#[tokio::test]
async fn an_existing_pod_shows_its_new_behavior_when_the_call_returns() {
    let cluster = Cluster::with_nodes().await;
    cluster.pod("web").await;
    for (behavior, expected) in [
        (PodBehavior::NeverReady, "Running"),
        (PodBehavior::Run, READY),
        (PodBehavior::Fail, CRASHING),
        (PodBehavior::Run, READY),
        (PodBehavior::Evict, "Failed Evicted"),
    ] {
        assert_eq!(set(&cluster, "web", behavior).await, expected);
    }

    let without_nodes = ControlPlane::shared().await.unwrap();
    for (plane, name, words) in [
        (cluster.plane, "web", "already ended"),
        (cluster.plane, "absent", "absent"),
        (without_nodes, "web", "start_with_nodes"),
    ] {
        let set = plane.set_pod_behavior(&cluster.ns, name, PodBehavior::Run);
        let error = set.await.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[tokio::test]
async fn scheduling_gates_and_readiness_gates_hold_a_pod_back() {
    let cluster = Cluster::with_nodes().await;
    let spec = json!({
        "schedulingGates": [{"name": "example.com/quota"}],
        "readinessGates": [{"conditionType": "example.com/balancer"}],
    });
    cluster.pod_with("web", json!({"spec": spec})).await;
    let gated = set(&cluster, "web", PodBehavior::Run).await;
    assert_eq!(gated, "Pending SchedulingGated");
    let ungate = json!({"spec": {"schedulingGates": null}});
    cluster.patch::<Pod>("web", ungate).await;
    until_pod(&cluster, "web", "Running").await;

    let gate = json!({"type": "example.com/balancer", "status": "True"});
    let patch = Patch::Strategic(json!({"status": {"conditions": [gate]}}));
    let api = cluster.api::<Pod>();
    api.patch_status("web", &Default::default(), &patch)
        .await
        .unwrap();
    until_pod(&cluster, "web", READY).await;
}

/// The spec of a pod that mounts this volume.
fn with_volume(mut volume: Value) -> Value {
    volume["name"] = "it".into();
    let mounts = json!([{"name": "it", "mountPath": "/it"}]);
    json!({"volumes": [volume], "containers": [{"volumeMounts": mounts}]})
}

fn with_variable(source: Value) -> Value {
    json!({"containers": [{"env": [{"name": "IT", "valueFrom": source}]}]})
}

fn with_variables(source: Value) -> Value {
    json!({"containers": [{"envFrom": [source]}]})
}

#[tokio::test]
async fn a_pod_starts_only_when_what_it_requires_exists() {
    let cluster = Cluster::with_nodes().await;
    let items = json!([{"key": "key", "path": "file"}]);
    let object = json!({"name": "it"});
    let key = json!({"name": "it", "key": "key"});
    let files = json!({"name": "it", "items": items});
    let optional_key = json!({"name": "it", "key": "key", "optional": true});
    let optional_files = json!({"name": "it", "items": items, "optional": true});
    let projected = |source| with_volume(json!({"projected": {"sources": [source]}}));
    let init = json!([{"name": "init", "image": "app", "envFrom": [{"secretRef": object}]}]);

    // Each row has a spec, its state while it waits, and the stage below at which it starts.
    #[rustfmt::skip]
    let cases = [
        (with_volume(json!({"configMap": optional_files})), READY, 0),
        (with_variable(json!({"secretKeyRef": optional_key})), READY, 0),
        (json!({"volumes": [{"name": "unmounted", "configMap": object}]}), READY, 0),
        (json!({"imagePullSecrets": [object]}), READY, 0),
        (with_volume(json!({"configMap": object})), CREATING, 1),
        (with_volume(json!({"secret": {"secretName": "it"}})), CREATING, 1),
        (with_volume(json!({"csi": {"driver": "any", "nodePublishSecretRef": object}})), CREATING, 1),
        (with_volume(json!({"flexVolume": {"driver": "any", "secretRef": object}})), CREATING, 1),
        (with_variables(json!({"configMapRef": object})), MISCONFIGURED, 1),
        (json!({"initContainers": init}), MISCONFIGURED, 1),
        (json!({"serviceAccountName": "it"}), CREATING, 1),
        (with_volume(json!({"configMap": files})), CREATING, 2),
        (projected(json!({"configMap": files})), CREATING, 2),
        (with_variable(json!({"configMapKeyRef": key})), MISCONFIGURED, 3),
        (with_variable(json!({"secretKeyRef": key})), MISCONFIGURED, 3),
        (with_volume(json!({"secret": {"secretName": "it", "items": items}})), CREATING, 3),
        (projected(json!({"secret": files})), CREATING, 3),
    ];
    for (index, (spec, ..)) in cases.iter().enumerate() {
        cluster
            .pod_with(&format!("p{index}"), json!({"spec": spec}))
            .await;
    }
    let check = async |stage| {
        for (index, (spec, waiting, starts_at)) in cases.iter().enumerate() {
            let name = format!("p{index}");
            if stage >= *starts_at {
                until_pod(&cluster, &name, READY).await;
            } else {
                // This returns once the stand-in has nothing left to do for the pod.
                let state = set(&cluster, &name, PodBehavior::Run).await;
                assert_eq!(state, *waiting, "at stage {stage}: {spec}");
            }
        }
    };
    check(0).await;

    cluster.config_map("it", json!({})).await;
    cluster.create::<Secret>("it", json!({})).await;
    cluster.create::<ServiceAccount>("it", json!({})).await;
    check(1).await;
    let waiting = &read::<Pod>(&cluster, "p11").await["status"]["containerStatuses"][0];
    let message = &waiting["state"]["waiting"]["message"];
    assert_eq!(message, r#"ConfigMap "it" has no key "key""#);

    let binary = json!({"binaryData": {"key": "AA=="}});
    cluster.patch::<ConfigMap>("it", binary).await;
    check(2).await;

    let text = json!({"binaryData": null, "data": {"key": ""}});
    cluster.patch::<ConfigMap>("it", text).await;
    cluster
        .patch::<Secret>("it", json!({"data": {"key": ""}}))
        .await;
    check(3).await;
}

#[tokio::test]
async fn a_running_pod_outlives_its_config_map_but_cannot_restart_without_its_environment() {
    let cluster = Cluster::with_nodes().await;
    cluster.config_map("it", json!({"key": "value"})).await;
    let variables = with_variables(json!({"configMapRef": {"name": "it"}}));
    let specs = [("files", mounting("it", &["key"])), ("env", variables)];
    for (name, spec) in specs {
        cluster.pod_with(name, json!({"spec": spec})).await;
        until_pod(&cluster, name, READY).await;
    }
    cluster.delete::<ConfigMap>("it").await;
    let blocked = "Running CreateContainerConfigError";
    for (name, restarted) in [("files", READY), ("env", blocked)] {
        assert_eq!(set(&cluster, name, PodBehavior::Run).await, READY);
        set(&cluster, name, PodBehavior::Fail).await;
        assert_eq!(set(&cluster, name, PodBehavior::Run).await, restarted);
    }
    cluster.config_map("it", json!({})).await;
    until_pod(&cluster, "env", READY).await;
}

#[tokio::test]
async fn a_deployment_rolls_out_replaces_evicted_pods_and_stalls_on_a_broken_image() {
    let cluster = Cluster::with_nodes().await;
    let fields = workload("v1", json!({"replicas": 2}));
    cluster.create::<Deployment>("web", fields).await;
    until::<Deployment>(&cluster, "web", "/status/availableReplicas", json!(2)).await;

    set_image::<Deployment>(&cluster, "v2").await;
    let ready = "v2: Running Ready";
    until_pods(&cluster, &[ready, ready]).await;

    let first = cluster.list::<Pod>().await[0].name_any();
    set(&cluster, &first, PodBehavior::Evict).await;
    let evicted = "v2: Failed Evicted";
    until_pods(&cluster, &[evicted, ready, ready]).await;

    set_image::<Deployment>(&cluster, &PodBehavior::Fail.image()).await;
    let broken = "kube-steady.test/fail: Running CrashLoopBackOff";
    until_pods(&cluster, &[broken, evicted, ready, ready]).await;

    cluster.delete::<Deployment>("web").await;
    until_pods(&cluster, &[]).await;
}

#[tokio::test]
async fn a_daemon_set_rolls_out_on_every_node_and_its_pods_become_endpoints() {
    let cluster = Cluster::with_nodes().await;
    let service = json!({"spec": {"selector": {"app": "web"}, "ports": [{"port": 80}]}});
    cluster.create::<Service>("web", service).await;
    cluster
        .create::<DaemonSet>("web", workload("v1", json!({})))
        .await;
    until::<DaemonSet>(&cluster, "web", "/status/numberReady", json!(2)).await;
    set_image::<DaemonSet>(&cluster, "v2").await;
    until_pods(&cluster, &["v2: Running Ready"; 2]).await;

    eventually("each node has a ready endpoint", async || {
        let slices = json!(cluster.list::<EndpointSlice>().await);
        let endpoints = slices[0]["endpoints"].as_array().into_iter().flatten();
        let ready: Vec<_> = endpoints
            .filter(|it| it["conditions"]["ready"] == true)
            .collect();
        let differ = |field: &str| ready[0][field] != ready[1][field];
        ready.len() == 2 && differ("nodeName") && differ("addresses")
    })
    .await;
    let nodes = Api::<Node>::all(cluster.client.clone());
    for node in nodes.list(&Default::default()).await.unwrap() {
        assert_eq!(condition(&json!(node), "Ready")["status"], "True");
        assert_eq!(node.spec.unwrap().taints, None);
    }
}

#[tokio::test]
async fn a_stateful_set_rolls_out_on_its_claims_and_follows_its_retention_policy() {
    let cluster = Cluster::with_nodes().await;
    let mut template = claim(None);
    template["metadata"] = json!({"name": "data"});
    let spec = json!({
        "replicas": 2,
        "serviceName": "web",
        "volumeClaimTemplates": [template],
        "persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete", "whenDeleted": "Delete"},
    });
    cluster
        .create::<StatefulSet>("web", workload("v1", spec))
        .await;
    until::<StatefulSet>(&cluster, "web", "/status/readyReplicas", json!(2)).await;
    let first = cluster.uid::<Claim>("data-web-0").await.unwrap();

    set_image::<StatefulSet>(&cluster, "v2").await;
    until_pods(&cluster, &["v2: Running Ready"; 2]).await;
    let scale = json!({"spec": {"replicas": 1}});
    cluster.patch::<StatefulSet>("web", scale).await;
    until_gone::<Claim>(&cluster, "data-web-1").await;
    assert_eq!(cluster.uid::<Claim>("data-web-0").await, Some(first));

    cluster.delete::<StatefulSet>("web").await;
    until_gone::<Claim>(&cluster, "data-web-0").await;
}

#[tokio::test]
async fn a_job_completes_or_fails_as_its_pods_do() {
    let cluster = Cluster::with_nodes().await;
    let (fail, run) = (PodBehavior::Fail.image(), PodBehavior::Run.image());
    let cases = [
        ("app", "Never", 0, "Complete"),
        ("app", "OnFailure", 0, "Complete"),
        (&*fail, "Never", 0, "Failed"),
        (&*fail, "OnFailure", 6, "Failed"),
        (&*run, "Never", 0, "Failed"),
    ];
    each(cases, async |(image, policy, limit, outcome)| {
        let cluster = cluster.sibling().await;
        let mut pod = running(image);
        pod["restartPolicy"] = policy.into();
        let spec = json!({"backoffLimit": limit, "template": {"spec": pod}});
        cluster.create::<Job>("job", json!({"spec": spec})).await;
        if image == run {
            until_pods(&cluster, &["kube-steady.test/run: Running Ready"]).await;
            let pod = cluster.list::<Pod>().await[0].name_any();
            delete_gracefully::<Pod>(&cluster, &pod).await;
        }
        eventually(&format!("the Job of {image} is {outcome}"), async || {
            condition(&read::<Job>(&cluster, "job").await, outcome)["status"] == "True"
        })
        .await;
    })
    .await;
}

#[tokio::test]
async fn a_claim_is_bound_grows_and_is_protected_while_a_pod_uses_it() {
    let cluster = Cluster::with_nodes().await;
    cluster.pod_with("web", using_claim("data")).await;
    until_pod(&cluster, "web", UNSCHEDULABLE).await;
    cluster.create::<Claim>("data", claim(None)).await;
    until_pod(&cluster, "web", READY).await;

    let grow = json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}});
    cluster.patch::<Claim>("data", grow).await;
    let grown = until::<Claim>(&cluster, "data", "/status/capacity/storage", json!("2Gi")).await;
    let volumes = Api::<PersistentVolume>::all(cluster.client.clone());
    let name = grown["spec"]["volumeName"].as_str().unwrap();
    let volume = async || json!(volumes.get_opt(name).await.unwrap());
    assert_eq!(volume().await["spec"]["capacity"]["storage"], "2Gi");

    cluster.delete::<Claim>("data").await;
    cluster.pod_with("late", using_claim("data")).await;
    let late = until_pod(&cluster, "late", UNSCHEDULABLE).await;
    let message = &condition(&late, "PodScheduled")["message"];
    assert_eq!(message, r#"PersistentVolumeClaim "data" is being deleted"#);

    delete_gracefully::<Pod>(&cluster, "web").await;
    until_gone::<Claim>(&cluster, "data").await;
    eventually("the volume is gone", async || volume().await.is_null()).await;
}

#[tokio::test]
async fn a_claim_follows_its_storage_class_even_if_that_comes_late() {
    let cluster = Cluster::with_nodes().await;
    let class = unique("class");
    for name in ["used", "unused"] {
        cluster.create::<Claim>(name, claim(Some(&class))).await;
    }
    cluster.pod_with("web", using_claim("used")).await;
    until_pod(&cluster, "web", UNSCHEDULABLE).await;
    let yaml = format!(
        "apiVersion: storage.k8s.io/v1\nkind: StorageClass\nmetadata: {{name: \
         {class}}}\nprovisioner: example.com/disks\nvolumeBindingMode: \
         WaitForFirstConsumer\nreclaimPolicy: Retain"
    );
    cluster.plane.apply(&yaml).await.unwrap();
    until_pod(&cluster, "web", READY).await;
    let unused = read::<Claim>(&cluster, "unused").await;
    assert_eq!(unused["status"]["phase"], "Pending");

    let used = read::<Claim>(&cluster, "used").await;
    let volumes = Api::<PersistentVolume>::all(cluster.client.clone());
    let volume = volumes
        .get(used["spec"]["volumeName"].as_str().unwrap())
        .await;
    let policy = volume
        .unwrap()
        .spec
        .unwrap()
        .persistent_volume_reclaim_policy;
    assert_eq!(policy.unwrap(), "Retain");
}

#[tokio::test]
async fn a_pod_gets_the_claim_of_its_ephemeral_volume() {
    let cluster = Cluster::with_nodes().await;
    let spec = with_volume(json!({"ephemeral": {"volumeClaimTemplate": claim(None)}}));
    cluster.pod_with("web", json!({"spec": spec})).await;
    until_pod(&cluster, "web", READY).await;
    let claim = read::<Claim>(&cluster, "web-it").await;
    assert_eq!(claim["status"]["phase"], "Bound");
}

#[tokio::test]
async fn the_garbage_collector_learns_of_each_new_crd_without_its_periodic_discovery() {
    let cluster = Cluster::with_nodes().await;
    // If each round waited for the discovery, which comes every 30 s, `soon` would give up.
    soon(async {
        for _ in 0..5 {
            collect_the_child_of_a_new_kind(&cluster).await;
        }
    })
    .await;
}

async fn collect_the_child_of_a_new_kind(cluster: &Cluster<'_>) {
    let group = format!("{}.example.com", unique("nodes"));
    cluster
        .plane
        .apply(&crd(&group, "v1", "Owner"))
        .await
        .unwrap();
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(&group, "v1", "Owner"));
    let owners = Api::namespaced_with(cluster.client.clone(), &cluster.ns, &resource);
    let owner = DynamicObject::new("owner", &resource);
    let owner = owners.create(&Default::default(), &owner).await.unwrap();
    let metadata = json!({"ownerReferences": [kube::Resource::owner_ref(&owner, &resource)]});
    cluster
        .create::<ConfigMap>("child", json!({"metadata": metadata}))
        .await;
    owners.delete("owner", &Default::default()).await.unwrap();
    until_gone::<ConfigMap>(cluster, "child").await;
}

#[test]
fn the_nodes_outlive_a_runtime_and_a_restart_and_stop_with_the_control_plane() {
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let plane = runtime()
        .block_on(ControlPlane::start_with_nodes())
        .unwrap();
    runtime().block_on(async {
        let cluster = Cluster::on(&plane).await;
        cluster
            .create::<Deployment>("web", workload("v1", json!({})))
            .await;
        until_pods(&cluster, &["v1: Running Ready"]).await;
        let waiting = cluster.sibling().await;
        let spec = mounting("it", &[]);
        waiting.create::<Pod>("web", json!({"spec": spec})).await;
        until_pod(&waiting, "web", CREATING).await;

        plane.restart().await.unwrap();
        set_image::<Deployment>(&cluster, "v2").await;
        waiting.config_map("it", json!({})).await;
        until_pods(&cluster, &["v2: Running Ready"]).await;
        until_pod(&waiting, "web", READY).await;
    });

    // The stand-in's thread and each server keep the folder for as long as they run.
    let folder = plane.kubeconfig().parent().unwrap().to_owned();
    drop(plane);
    assert!(!folder.exists());
}
