//! The examples as real processes: replicas, probes and signals.

use std::time::Duration;

use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Pod},
};
use kube_steady::testing::{Account, ControlPlane};
use serde_json::json;
use support::{
    Cluster,
    consul::{Agent, Mesh},
    each, eventually,
    fdb::{CONFIG, Fdb, spec},
    net::{Http, Proxy},
    programs::{Example, Running, kubectl_apply},
};

/// An account with exactly the rights that an example's `--print-rbac` gives.
pub async fn account_for(plane: &ControlPlane, print_rbac: &Example) -> Account {
    let account = plane.account([]).await.unwrap();
    let name = account
        .user()
        .replace("system:serviceaccount:default:", "default/");
    let offline = print_rbac
        .clone()
        .var("KUBECONFIG", "/no/cluster")
        .args(&["--service-account", &name]);
    kubectl_apply(
        plane.kubeconfig(),
        &offline.output().await.expect_code(0).stdout,
    )
    .await;
    account
}

pub async fn probe_until(url: &str, path: &str, code: u16) {
    eventually(&format!("{path} is {code}"), async || {
        Http::new().get(&format!("{url}{path}")).await.unwrap().0 == code
    })
    .await;
}

fn writes(replica: &Running) -> usize {
    replica.0.log().matches("changed reason=").count()
}

#[tokio::test]
async fn a_standby_takes_over_from_a_leader_that_is_killed_paused_or_cut_off() {
    let fate = async |how: &str| {
        let fdb = Fdb::new(Cluster::shared().await, spec(false, false)).await;
        let cluster = &fdb.0;
        let operator = fdb.operator("0").args(&[
            "--lease",
            &format!("{}/fdb", cluster.ns),
            // The leader must keep its Lease when a busy server stalls for a few seconds.
            "--lease-duration",
            "15",
            "--probes",
            "127.0.0.1:0",
        ]);
        let account = account_for(cluster.plane, &operator.clone().args(&["--print-rbac"])).await;
        let (proxy, through_proxy) = Proxy::for_kubeconfig(account.kubeconfig()).await;
        let holder = async || {
            cluster
                .get::<Lease>("fdb")
                .await
                .unwrap()
                .spec
                .unwrap()
                .holder_identity
                .unwrap()
        };
        let repaired = async || {
            cluster
                .patch::<ConfigMap>(CONFIG, json!({"data": {"running-version": "vandalized"}}))
                .await;
            eventually("the leader repairs it", async || {
                cluster.data(CONFIG).await["running-version"] != "vandalized"
            })
            .await;
        };

        let old = operator
            .clone()
            .kubeconfig(&through_proxy)
            .var("HOSTNAME", "old")
            .spawn();
        fdb.settle().await;
        let new = operator
            .kubeconfig(account.kubeconfig())
            .var("HOSTNAME", "new")
            .spawn();
        probe_until(&new.probes().await, "/readyz", 200).await;
        repaired().await;
        eventually("the leader has logged it", async || {
            old.0.log().contains(r#"reason="updated""#)
        })
        .await;
        assert!(
            holder().await.starts_with("old") && writes(&new) == 0,
            "a standby is ready, and does not write"
        );

        let before = writes(&old);
        match how {
            "cut off" => proxy.set_silent(true),
            signal => old.signal(signal),
        }
        repaired().await;
        assert!(holder().await.starts_with("new"));
        if how != "KILL" {
            // The old leader wakes to a ConfigMap that wants repair, and to nobody else doing it.
            new.signal("STOP");
            cluster
                .patch::<ConfigMap>(CONFIG, json!({"data": {"running-version": "bait"}}))
                .await;
            proxy.set_silent(false);
            old.signal("CONT");
            old.logs(r#"gate="lease/fdb" state="standby""#).await;
            old.terminate().await;
            assert_eq!(
                (
                    writes(&old),
                    &*cluster.data(CONFIG).await["running-version"]
                ),
                (before, "bait"),
                "{how}"
            );
            new.signal("CONT");
        }
        new.terminate().await;
        assert_eq!(holder().await, "", "it releases the Lease on shutdown");
    };
    tokio::join!(fate("KILL"), fate("STOP"), fate("cut off"));
}

#[tokio::test]
async fn it_is_live_through_a_large_first_sync_and_with_its_rights_revoked() {
    // On a shared server these pods would slow other tests, and to delete them can outlast a request.
    let plane = ControlPlane::start().await.unwrap();
    let (cluster, agent) = (Cluster::on(&plane).await, Agent::shared().await);
    each(0..2000, async |n| cluster.pod(&format!("p{n}")).await).await;
    let access = [cluster.access::<Pod>(&["get", "list", "watch"])];
    let account = cluster.plane.account(access.clone()).await.unwrap();
    let reaper = Mesh::new(agent, &cluster, 1).await.reaper(&cluster);
    let running = reaper
        .kubeconfig(account.kubeconfig())
        .var("TOKIO_WORKER_THREADS", "1")
        .args(&["--probes", "127.0.0.1:0"])
        .spawn();
    let (url, http) = (running.probes().await, Http::new());
    let ready_is = async |code| {
        eventually(&format!("/readyz is {code}"), async || {
            assert_eq!(
                http.get(&format!("{url}/livez")).await,
                Some((200, "ok".into()))
            );
            http.get(&format!("{url}/readyz")).await.unwrap().0 == code
        })
        .await;
    };
    ready_is(200).await;

    account.revoke().await.unwrap();
    ready_is(500).await;
    let body = http.get(&format!("{url}/readyz")).await.unwrap().1;
    assert!(
        body.contains("[-]pods failed: cannot watch pods")
            && body.contains(r#"verbs: ["get", "list", "watch"]"#),
        "{body}"
    );
    account.grant(access).await.unwrap();
    ready_is(200).await;
    running.terminate().await;
}

#[tokio::test]
async fn sigterm_ends_every_example_cleanly_while_its_requests_hang() {
    let cluster = Cluster::shared().await;
    let jwt = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&jwt, "a.b.c").unwrap();
    let (jwt, lease) = (jwt.path().to_str().unwrap(), format!("{}/x", cluster.ns));
    let ends = async |name: &str, args: &[&str]| {
        let (proxy, kubeconfig) = Proxy::for_kubeconfig(cluster.kubeconfig()).await;
        proxy.set_silent(true);
        let running = Example::new(name)
            .kubeconfig(&kubeconfig)
            .var("CONSUL_HTTP_ADDR", &proxy.server.address.to_string())
            .args(args)
            .spawn();
        eventually("a request hangs", async || proxy.connections() > 0).await;
        // Far below every deadline of a request, so it is not those that end it.
        tokio::time::timeout(Duration::from_secs(10), running.terminate())
            .await
            .unwrap();
    };
    for mode in [
        &[][..],
        &["--once"],
        &["--lease", &lease],
        &["--lease", &lease, "--once"],
    ] {
        ends("consul_tokens", &[&["--auth-method", "k8s"], mode].concat()).await;
        ends("fdb_config", mode).await;
        ends("propagate_rbac", mode).await;
    }
    ends(
        "rbac_fail_fast",
        &["--namespace", "a", "--secret", "b", "--wait"],
    )
    .await;
    ends(
        "consul_login",
        &[
            "--auth-method",
            "k8s",
            "--jwt-file",
            jwt,
            "--pod",
            "a/b",
            "--token-file",
            "out",
        ],
    )
    .await;
}

#[tokio::test]
async fn every_example_has_help_and_refuses_bad_flags_without_a_panic() {
    for name in [
        "consul_tokens",
        "consul_login",
        "rbac_fail_fast",
        "fdb_config",
        "propagate_rbac",
    ] {
        assert!(
            Example::new(name)
                .args(&["--help"])
                .output()
                .await
                .expect_code(0)
                .stdout
                .contains("Usage:")
        );
    }
    let fdb = || Example::new("fdb_config");
    for args in [
        &["--grace", "-1"][..],
        &["--grace", "NaN"],
        &["--lease", "no-slash"],
        &["--lease", "a/b", "--dry-run"],
    ] {
        fdb().args(args).output().await.expect_code(2);
    }
    for args in [
        &["--print-rbac", "--namespace", ""][..],
        &["--print-rbac", "--lease", "a/b", "--lease-duration", "0"],
        &["--once"],
    ] {
        assert!(
            fdb()
                .args(args)
                .output()
                .await
                .expect_code(1)
                .stdout
                .is_empty()
        );
    }
    let manifest = Example::new("consul_tokens")
        .args(&["--print-rbac", "--namespace", "a", "--lease", "b/c"])
        .output()
        .await
        .expect_code(0)
        .stdout;
    assert_eq!(manifest.matches("verbs:").count(), 3);
    assert!(
        manifest.contains(r#"resourceNames: ["c"]"#) && !manifest.contains("ClusterRole"),
        "{manifest}"
    );
}
