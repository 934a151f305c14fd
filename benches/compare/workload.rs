//! Pods as a cluster has them. Workloads differ in their containers, environment and volumes, and
//! the pods of one differ in their IDs, nodes, addresses and times.

use fastrand::Rng;
use serde_json::{Value, json};

const CONDITIONS: [&str; 5] = [
    "PodReadyToStartContainers",
    "Initialized",
    "Ready",
    "ContainersReady",
    "PodScheduled",
];

/// The same number always gives the same workload.
pub struct Workload {
    replica_set: String,
    metadata: Value,
    containers: Vec<Value>,
    image_ids: Vec<String>,
    volumes: Vec<Value>,
}

impl Workload {
    /// It mounts the ConfigMap `app-NUMBER`, which no other does.
    pub fn new(number: usize) -> Self {
        let random = &mut Rng::with_seed(number as u64);
        let app = format!("{}-{}", word(random), word(random));
        let hash = hex(random, 10);
        let replica_set = format!("{app}-{hash}");

        let items = json!([{"key": "settings", "path": "settings.yaml"}]);
        let config = json!({"name": format!("app-{number}"), "items": items});
        let mut volumes = vec![json!({"name": "config", "configMap": config})];
        volumes.extend((0..random.usize(..4)).map(|n| volume(random, n)));
        let containers: Vec<Value> = (0..random.usize(1..=3))
            .map(|n| container(random, n, &volumes))
            .collect();
        let image_ids = containers.iter().map(|it| {
            let (repository, _tag) = it["image"].as_str().unwrap().split_once(':').unwrap();
            format!("{repository}@sha256:{}", hex(random, 64))
        });
        let image_ids = image_ids.collect();

        let uid = [8, 4, 4, 4, 12].map(|length| hex(random, length)).join("-");
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": replica_set, "uid": uid, "controller": true});
        let mut metadata = json!({
            "generateName": format!("{replica_set}-"),
            "labels": {"app": app, "pod-template-hash": hash},
            "annotations": {"checksum/config": hex(random, 64)},
            "ownerReferences": [owner],
        });
        for _ in 0..random.usize(..5) {
            metadata["labels"][format!("example.test/{}", word(random))] = word(random).into();
        }
        Self {
            replica_set,
            metadata,
            containers,
            image_ids,
            volumes,
        }
    }

    /// The name, the fields and the status of one pod.
    pub fn pod(&self, number: usize) -> (String, Value, Value) {
        let random = &mut Rng::with_seed(!(number as u64));
        let name = format!("{}-{}", self.replica_set, hex(random, 8));

        // Admission gives each pod a volume of another name for its token.
        let token = format!("kube-api-access-{}", hex(random, 5));
        let sources =
            json!([{"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}}]);
        let mut volumes = self.volumes.clone();
        volumes.push(json!({"name": token, "projected": {"sources": sources}}));
        let mut containers = self.containers.clone();
        for container in &mut containers {
            let mount = json!({"name": token, "readOnly": true, "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"});
            container["volumeMounts"]
                .as_array_mut()
                .unwrap()
                .push(mount);
        }

        let host = address(random);
        let node = format!("node-{}", host.replace('.', "-"));
        let spec = json!({"serviceAccountName": "default", "nodeName": node, "containers": containers, "volumes": volumes});
        let fields = json!({"metadata": self.metadata, "spec": spec});
        (name, fields, self.status(random, &host))
    }

    fn status(&self, random: &mut Rng, host: &str) -> Value {
        let minute = format!(
            "2026-{:02}-{:02}T{:02}:{:02}",
            random.u8(1..=12),
            random.u8(1..=28),
            random.u8(..24),
            random.u8(..60)
        );
        let time = |random: &mut Rng| format!("{minute}:{:02}Z", random.u8(..60));
        let conditions = CONDITIONS
            .map(|it| json!({"type": it, "status": "True", "lastTransitionTime": time(random)}));
        let statuses = self
            .containers
            .iter()
            .zip(&self.image_ids)
            .map(|(container, image_id)| {
                json!({
                    "name": container["name"],
                    "ready": true,
                    "started": true,
                    "restartCount": random.u8(..3),
                    "image": container["image"],
                    "imageID": image_id,
                    "containerID": format!("containerd://{}", hex(random, 64)),
                    "state": {"running": {"startedAt": time(random)}},
                })
            });
        let statuses: Vec<Value> = statuses.collect();
        json!({
            "phase": "Running",
            "hostIP": host,
            "podIP": address(random),
            "startTime": time(random),
            "conditions": conditions,
            "containerStatuses": statuses,
        })
    }
}

fn container(random: &mut Rng, position: usize, volumes: &[Value]) -> Value {
    let name = format!("{}-{position}", word(random));
    let image = format!(
        "registry.example.test/{}/{name}:{}.{}",
        word(random),
        random.u8(..9),
        random.u8(..)
    );
    let args: Vec<String> = (0..random.usize(..12))
        .map(|_| format!("--{}={}", word(random), value(random)))
        .collect();
    let env: Vec<Value> = (0..random.usize(2..16))
        .map(|n| variable(random, n))
        .collect();
    let mounts = volumes.iter().enumerate().map(|(n, volume)| {
        json!({"name": volume["name"], "mountPath": format!("/{}/{n}", word(random))})
    });
    let mounts: Vec<Value> = mounts.collect();
    let port = random.u16(1024..);
    let memory = format!("{}Mi", random.u16(16..4096));
    let mut container = json!({
        "name": name,
        "image": image,
        "args": args,
        "env": env,
        "ports": [{"containerPort": port}],
        "resources": {"requests": {"cpu": format!("{}m", random.u16(10..2000)), "memory": memory}, "limits": {"memory": memory}},
        "volumeMounts": mounts,
    });
    if random.bool() {
        container["readinessProbe"] =
            json!({"httpGet": {"path": format!("/{}", word(random)), "port": port}});
    }
    if random.bool() {
        container["securityContext"] =
            json!({"runAsUser": random.u16(1..), "readOnlyRootFilesystem": random.bool()});
    }
    container
}

fn variable(random: &mut Rng, position: usize) -> Value {
    let name = format!("{}_{}{position}", word(random), word(random)).to_uppercase();
    match random.u8(..8) {
        0 => json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}),
        1 => {
            json!({"name": name, "valueFrom": {"secretKeyRef": {"name": word(random), "key": word(random)}}})
        }
        _ => json!({"name": name, "value": value(random)}),
    }
}

fn volume(random: &mut Rng, position: usize) -> Value {
    let name = format!("{}-{position}", word(random));
    match random.u8(..4) {
        0 => json!({"name": name, "emptyDir": {}}),
        1 => json!({"name": name, "secret": {"secretName": word(random)}}),
        2 => json!({"name": name, "persistentVolumeClaim": {"claimName": word(random)}}),
        _ => json!({"name": name, "hostPath": {"path": format!("/var/{}", word(random))}}),
    }
}

fn value(random: &mut Rng) -> String {
    match random.u8(..4) {
        0 => random.u16(..).to_string(),
        1 => format!(
            "https://{}.{}.example.test/{}",
            word(random),
            word(random),
            word(random)
        ),
        2 => format!("/etc/{}/{}.yaml", word(random), word(random)),
        _ => word(random),
    }
}

/// Random letters, which compress less well than a real word.
fn word(random: &mut Rng) -> String {
    (0..random.usize(4..10))
        .map(|_| random.lowercase())
        .collect()
}

fn hex(random: &mut Rng, length: usize) -> String {
    (0..length).map(|_| random.digit(16)).collect()
}

fn address(random: &mut Rng) -> String {
    format!(
        "10.{}.{}.{}",
        random.u8(..),
        random.u8(..),
        random.u8(1..255)
    )
}
