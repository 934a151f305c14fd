//! The program `fdb_config`. No FoundationDB server runs here, and the tests play the kubelet.

use futures::StreamExt;
use kube::{
    ResourceExt,
    runtime::{WatchStreamExt, watcher},
};

use super::*;
use support::fdb::{CA, CONFIG, Fdb, is_ready, required_keys, spec};

/// The stage, as the ConfigMap and the status show it.
async fn stage(fdb: &Fdb<'_>) -> &'static str {
    let (data, status) = (
        fdb.0.data(CONFIG).await,
        fdb.object().await.data["status"].take(),
    );
    let monitor = &data["fdbmonitor-conf-storage"];
    let (tls, plain) = (monitor.contains(":4500:tls"), monitor.contains(":4501"));
    assert_eq!(
        (&status["requiredAddresses"], &status["connectionString"]),
        (
            &json!({"tls": tls, "nonTLS": plain}),
            &json!(data["cluster-file"])
        )
    );
    assert_eq!(
        status["generations"]["hasExtraListeners"].is_number(),
        tls && plain
    );
    match (tls, plain, data["cluster-file"].contains(":4500:tls")) {
        (false, true, false) if monitor.contains("tls_verify_peers") => "certificates",
        (false, true, false) => "plain",
        (true, true, false) => "both listeners",
        (true, true, true) => "tls coordinators",
        (true, false, true) => "tls only",
        other => panic!("the coordinators are out of reach: {other:?}"),
    }
}

/// Runs a new process for one pass, and another if that pass has left one of the two pods missing.
async fn step(fdb: &Fdb<'_>) {
    let once = fdb.operator("0").args(&["--once"]);
    once.output().await.expect_code(0);
    if uids(fdb).await.len() < 2 {
        once.output().await.expect_code(0);
    }
}

async fn uids(fdb: &Fdb<'_>) -> Vec<String> {
    fdb.0
        .list::<Pod>()
        .await
        .iter()
        .map(|pod| pod.uid().unwrap())
        .collect()
}

/// Runs a new process for every pass until the cluster is reconciled, and returns the stages seen.
async fn walk(fdb: &Fdb<'_>) -> Vec<&'static str> {
    let mut stages = Vec::new();
    while !fdb.is_reconciled().await {
        let before = uids(fdb).await;
        step(fdb).await;
        let (after, now) = (uids(fdb).await, stage(fdb).await);
        assert!(
            before.iter().filter(|uid| !after.contains(uid)).count() <= 1,
            "one pod at a time"
        );
        let data = fdb.0.data(CONFIG).await;
        assert!(
            fdb.0
                .list::<Pod>()
                .await
                .iter()
                .flat_map(required_keys)
                .all(|key| data.contains_key(&key))
        );
        if stages.last() != Some(&now) {
            stages.push(now);
            step(fdb).await;
            assert_eq!(
                (uids(fdb).await, stage(fdb).await),
                (after, now),
                "nothing moves while a pod is not Ready"
            );
        }
        fdb.make_pods_ready().await;
    }
    stages
}

#[tokio::test]
async fn tls_goes_on_and_off_through_every_stage_with_a_restart_at_every_step() {
    let fdb = Fdb::new(Cluster::shared().await, spec(false, false)).await;
    fdb.operator("0")
        .args(&["--once", "--dry-run"])
        .output()
        .await
        .expect_code(0);
    assert!(fdb.0.data(CONFIG).await.is_empty() && uids(&fdb).await.is_empty());
    assert_eq!(walk(&fdb).await, ["plain"]);
    assert!(fdb.0.data(CONFIG).await.keys().eq([
        "cluster-file",
        "fdbmonitor-conf-storage",
        "running-version"
    ]));
    let pod = fdb.0.get::<Pod>("db-storage-2").await.unwrap();
    let label = |name: &str| &*pod.labels()[&format!("foundationdb.org/fdb-{name}")];
    assert_eq!(
        [
            label("cluster-name"),
            label("process-class"),
            label("process-group-id")
        ],
        ["db", "storage", "storage-2"]
    );

    fdb.set_spec(spec(true, true)).await;
    assert_eq!(
        walk(&fdb).await,
        [
            "certificates",
            "both listeners",
            "tls coordinators",
            "tls only"
        ]
    );
    assert_eq!(fdb.0.data(CONFIG).await["ca-file"], CA);

    let before = (fdb.0.data(CONFIG).await, uids(&fdb).await);
    let mut mistyped = spec(true, true);
    mistyped["processCounts"]["log"] = 100_000.into();
    fdb.set_spec(mistyped).await;
    let refused = fdb
        .operator("0")
        .args(&["--once"])
        .output()
        .await
        .expect_code(1);
    assert!(
        refused.stderr.contains("processCounts.log is above"),
        "{refused:?}"
    );
    assert_eq!((fdb.0.data(CONFIG).await, uids(&fdb).await), before);

    fdb.set_spec(spec(false, false)).await;
    assert_eq!(
        walk(&fdb).await,
        [
            "tls coordinators",
            "both listeners",
            "certificates",
            "plain"
        ]
    );
    assert!(!fdb.0.data(CONFIG).await.contains_key("ca-file"));
}

#[tokio::test]
async fn tls_needs_no_ca_and_a_ca_that_leaves_the_spec_stays_until_its_last_pod_has_gone() {
    let fdb = Fdb::new(Cluster::shared().await, spec(false, false)).await;
    walk(&fdb).await;
    fdb.set_spec(spec(false, true)).await;
    assert_eq!(walk(&fdb).await.last(), Some(&"tls only"));
    for has_ca in [true, false] {
        fdb.set_spec(spec(has_ca, true)).await;
        assert_eq!(walk(&fdb).await, ["tls only"]);
        let mounts_ca = |pod: &Pod| required_keys(pod).contains(&"ca-file".into());
        assert!(
            fdb.0
                .list::<Pod>()
                .await
                .iter()
                .all(|pod| mounts_ca(pod) == has_ca)
        );
        assert_eq!(fdb.0.data(CONFIG).await.contains_key("ca-file"), has_ca);
    }
}

#[tokio::test]
async fn pods_without_the_labels_of_children_are_taken_over_before_any_is_replaced_or_pruned() {
    let mut three = spec(false, false);
    three["processCounts"]["storage"] = 3.into();
    let fdb = Fdb::new(Cluster::shared().await, three).await;
    walk(&fdb).await;
    let labels = json!({"kube-steady/children": null, "kube-steady/parent": null});
    let as_in_0_2 =
        json!({"metadata": {"labels": labels, "annotations": {"kube-steady/child": null}}});
    for number in 1..=3 {
        fdb.0
            .patch::<Pod>(&format!("db-storage-{number}"), as_in_0_2.clone())
            .await;
    }
    let before = uids(&fdb).await;
    fdb.set_spec(spec(true, false)).await;
    step(&fdb).await;
    assert_eq!(uids(&fdb).await, before);
    step(&fdb).await;
    assert_eq!(uids(&fdb).await, before[..2]);
    assert_eq!(walk(&fdb).await, ["certificates"]);
}

#[tokio::test]
async fn leaves_alone_a_cluster_whose_config_map_or_pods_it_did_not_create() {
    for foreign in ["config map", "pod"] {
        let fdb = Fdb::new(Cluster::shared().await, spec(true, true)).await;
        let owner = json!({"apiVersion": "apps.foundationdb.org/v1beta2", "kind": "FoundationDBCluster", "name": "db", "uid": fdb.object().await.uid(), "controller": true});
        let upstreams = json!({"metadata": {"labels": {"foundationdb.org/fdb-cluster-name": "db"}, "ownerReferences": [owner]}});
        match foreign {
            "config map" => drop(fdb.0.create::<ConfigMap>(CONFIG, upstreams).await),
            _ => drop(fdb.0.pod_with("db-storage-2", upstreams).await),
        }
        let state = async || {
            (
                fdb.0.list::<ConfigMap>().await,
                fdb.0.list::<Pod>().await,
                fdb.object().await,
            )
        };
        let before = state().await;
        let output = fdb
            .operator("0")
            .args(&["--once"])
            .output()
            .await
            .expect_code(0);
        assert!(
            output.stderr.contains("leaving this cluster alone") && state().await == before,
            "{foreign}: {output:?}"
        );
    }
}

#[tokio::test]
async fn over_random_edits_and_restarts_no_pod_ever_requires_a_missing_key() {
    let fdb = Fdb::new(Cluster::shared().await, spec(true, true)).await;
    let cluster = &fdb.0;
    let manifest = fdb.operator("0").args(&["--print-rbac"]);
    let account = crate::production::account_for(cluster.plane, &manifest).await;
    let operator = fdb.operator("0").kubeconfig(account.kubeconfig());

    // Both kinds are in one etcd, so here their resource versions give one order of all changes.
    let history = std::cell::RefCell::new(std::collections::BTreeMap::<
        u64,
        (bool, String, Vec<String>),
    >::new());
    let record = |object: &kube::api::ObjectMeta, is_pod, keys| {
        history.borrow_mut().insert(
            object.resource_version.as_ref().unwrap().parse().unwrap(),
            (is_pod, object.name.clone().unwrap(), keys),
        );
    };
    let pods = watcher(cluster.api::<Pod>(), Default::default())
        .default_backoff()
        .for_each(async |event| match event.unwrap() {
            watcher::Event::Apply(pod) | watcher::Event::InitApply(pod) => {
                record(&pod.metadata, true, required_keys(&pod))
            }
            watcher::Event::Delete(pod) => record(&pod.metadata, true, Vec::new()),
            _ => {}
        });
    let maps = watcher(cluster.api::<ConfigMap>(), Default::default())
        .applied_objects()
        .for_each(async |map| {
            let map = map.unwrap();
            record(
                &map.metadata,
                false,
                map.data
                    .iter()
                    .flatten()
                    .filter(|(_, value)| !value.is_empty())
                    .map(|(key, _)| key.clone())
                    .collect(),
            );
        });
    let edits = async {
        let (mut random, mut running) = (fastrand::Rng::with_seed(5), operator.spawn());
        for _ in 0..25 {
            let mut next = spec(random.bool(), random.bool());
            next["processCounts"] = json!({"storage": random.u8(1..3), "log": random.i8(-1..2)});
            fdb.set_spec(next).await;
            for _ in 0..random.u8(0..6) {
                fdb.make_pods_ready().await;
                let all_ready = async {
                    eventually("a pod is replaced", async || {
                        !cluster.list::<Pod>().await.iter().all(is_ready)
                    })
                    .await
                };
                // The operator may have nothing to do; this only paces the edits.
                drop(tokio::time::timeout(Duration::from_millis(300), all_ready).await);
            }
            if random.u8(0..3) == 0 {
                drop(running);
                running = operator.spawn();
            }
        }
        fdb.set_spec(spec(false, false)).await;
        fdb.settle().await;
        eventually("only the wanted keys are left", async || {
            cluster.data(CONFIG).await.len() == 3
        })
        .await;
        let last: u64 = cluster
            .get::<ConfigMap>(CONFIG)
            .await
            .unwrap()
            .resource_version()
            .unwrap()
            .parse()
            .unwrap();
        eventually("the history is whole", async || {
            history.borrow().contains_key(&last)
        })
        .await;
        running.terminate().await;
    };
    tokio::select! { () = edits => {}, () = pods => unreachable!(), () = maps => unreachable!() }

    let (mut present, mut required, mut removals) =
        (Vec::new(), std::collections::HashMap::new(), 0);
    for (version, (is_pod, name, keys)) in history.into_inner() {
        if is_pod {
            required.insert(name, keys);
        } else {
            removals += present.iter().filter(|key| !keys.contains(key)).count();
            present = keys;
        }
        assert!(
            required.values().flatten().all(|key| present.contains(key)),
            "at {version}: {required:?} but only {present:?}"
        );
    }
    assert!(removals >= 2, "too little happened to prove anything");
}

#[tokio::test]
async fn an_evicted_pod_is_replaced_and_the_sidecar_gets_tls_with_the_ca() {
    let mut with_sidecar_tls = spec(true, false);
    with_sidecar_tls["sidecarContainer"] = json!({"enableTls": true});
    let fdb = Fdb::new(Cluster::shared().await, with_sidecar_tls).await;
    assert_eq!(walk(&fdb).await, ["certificates"]);
    let status = json!({"phase": "Failed", "conditions": [{"type": "Ready", "status": "False"}]});
    let evicted = fdb.0.set_pod_status("db-storage-1", status).await.unwrap();
    step(&fdb).await;
    let replacement = fdb.0.get::<Pod>("db-storage-1").await.unwrap();
    assert_ne!(replacement.uid(), evicted.uid());
    assert_eq!(
        json!(replacement)["spec"]["containers"][1]["args"],
        json!(["--tls"])
    );
}
