//! The programs `consul_tokens` and `rbac_fail_fast`.

use k8s_openapi::api::core::v1::{Pod, Secret};
use serde_json::json;

use super::*;
use support::{
    consul::{Agent, Mesh},
    eventually,
    programs::{Example, kubectl_apply},
};

#[tokio::test]
async fn once_makes_a_second_pass_after_the_grace_period_and_a_dry_run_revokes_nothing() {
    let (cluster, agent) = (Cluster::shared().await, Agent::shared().await);
    let mesh = Mesh::new(agent, &cluster, 2).await;
    let (live, gone) = (
        [mesh.start_pod(&cluster, "live").await],
        [mesh.start_pod(&cluster, "gone").await],
    );
    cluster.delete::<Pod>("gone").await;
    let once = mesh.reaper(&cluster).args(&["--once", "--grace", "0.5"]);

    let dry = once
        .clone()
        .args(&["--dry-run"])
        .output()
        .await
        .expect_code(0);
    assert!(
        dry.stdout.contains("dry run: 1 changed") && mesh.surviving(&gone).await == 1,
        "{dry:?}"
    );
    let real = once.output().await.expect_code(0);
    assert!(
        real.stdout.contains(&format!(
            "removed {}: pod {}/gone is gone",
            gone[0], cluster.ns
        )),
        "{real:?}"
    );
    assert_eq!(
        (mesh.surviving(&live).await, mesh.surviving(&gone).await),
        (1, 0)
    );

    for (args, words) in [
        (["--auth-method", "misspelt"], "no such auth method"),
        (["--auth-method", ""], "invalid auth method"),
        (["--namespace", ""], "invalid namespace"),
    ] {
        let failed = once.clone().args(&args).output().await.expect_code(1);
        assert!(
            failed.stdout.is_empty() && failed.stderr.contains(words),
            "{failed:?}"
        );
    }
}

#[tokio::test]
async fn the_loop_logs_a_fatal_error_lives_on_heals_and_follows_departures() {
    let (cluster, agent) = (Cluster::shared().await, Agent::shared().await);
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let (early, late) = (
        [mesh.start_pod(&cluster, "early").await],
        [mesh.start_pod(&cluster, "late").await],
    );
    cluster.delete::<Pod>("early").await;
    let account = cluster.account::<Pod>(&[]).await;
    let running = mesh
        .reaper(&cluster)
        .kubeconfig(account.kubeconfig())
        .args(&["--grace", "0.2"])
        .spawn();
    running.logs("cannot list pods").await;

    account
        .grant([cluster.access::<Pod>(&["get", "list", "watch"])])
        .await
        .unwrap();
    eventually("the first orphan goes", async || {
        mesh.surviving(&early).await == 0
    })
    .await;
    assert_eq!(mesh.surviving(&late).await, 1);
    cluster.delete::<Pod>("late").await;
    running.logs(&format!("scope={}/late", cluster.ns)).await;
    eventually("the second orphan goes", async || {
        mesh.surviving(&late).await == 0
    })
    .await;
    running.terminate().await;
}

#[tokio::test]
async fn rbac_fail_fast_prints_only_the_fix_on_stdout_and_waits_if_asked() {
    let cluster = Cluster::shared().await;
    cluster
        .create::<Secret>(
            "tls",
            json!({"stringData": {"tls.crt": "hunter2", "tls.key": "hunter2"}}),
        )
        .await;
    let account = cluster.account::<Secret>(&[]).await;
    let example = Example::new("rbac_fail_fast")
        .kubeconfig(account.kubeconfig())
        .args(&["--namespace", &cluster.ns]);
    let read = example.clone().args(&["--secret", "tls"]);
    let refused = read.output().await.expect_code(1);
    assert!(refused.stderr.contains(&format!(
        "error: cannot list secrets in namespace {:?}: forbidden for {}",
        cluster.ns,
        account.user()
    )));

    let waiting = read.clone().args(&["--wait"]).spawn();
    waiting.logs("the cache is failed").await;
    kubectl_apply(cluster.kubeconfig(), &refused.stdout).await;
    assert_eq!(waiting.exit_code().await, Some(0));
    assert!(waiting.0.log().contains("the cache is ready") && !waiting.0.log().contains("hunter2"));
    assert_eq!(
        read.output().await.expect_code(0).stdout,
        "tls.crt\ntls.key\n"
    );
    assert!(
        example
            .args(&["--secret", "nope"])
            .output()
            .await
            .expect_code(1)
            .stderr
            .contains("there is no Secret")
    );
}

#[tokio::test]
async fn once_still_revokes_in_the_namespaces_that_it_may_read() {
    let (cluster, agent) = (Cluster::shared().await, Agent::shared().await);
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let gone = [mesh.start_pod(&cluster, "gone").await];
    cluster.delete::<Pod>("gone").await;
    let account = cluster.account::<Pod>(&["get", "list", "watch"]).await;
    let once = mesh.reaper(&cluster).kubeconfig(account.kubeconfig());
    let failed = once
        .args(&["--once", "--grace", "0.2", "--namespace", "forbidden"])
        .output()
        .await
        .expect_code(1);
    assert!(
        failed.stdout.is_empty() && mesh.surviving(&gone).await == 0,
        "{failed:?}"
    );
}

#[tokio::test]
async fn the_loop_names_a_missing_right_before_it_is_needed() {
    let (cluster, agent) = (Cluster::shared().await, Agent::shared().await);
    let (mesh, account) = (
        Mesh::new(agent, &cluster, 1).await,
        cluster.account::<Pod>(&["list", "watch"]).await,
    );
    mesh.reaper(&cluster)
        .kubeconfig(account.kubeconfig())
        .spawn()
        .logs(r#"verbs: ["get"]"#)
        .await;
}
