//! The programs `consul_tokens` and `rbac_fail_fast`.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use k8s_openapi::api::core::v1::{Pod, Secret};
use serde_json::json;

use super::*;
use support::{
    consul::{Agent, Mesh},
    each, eventually,
    net::{Http, stand_in},
    programs::{Example, kubectl_apply},
};

#[tokio::test]
async fn once_makes_a_second_pass_after_the_grace_period_and_a_dry_run_revokes_nothing() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 2).await;
    let live = [mesh.start_pod(&cluster, "live").await];
    let gone = [mesh.start_pod(&cluster, "gone").await];
    cluster.delete::<Pod>("gone").await;
    let once = mesh.reaper(&cluster).args(&["--once", "--grace", "0.5"]);

    let dry = once
        .clone()
        .args(&["--dry-run"])
        .output()
        .await
        .expect_code(0);
    assert!(dry.stdout.contains("dry run: 1 changed"), "{dry:?}");
    assert_eq!(mesh.surviving(&gone).await, 1, "{dry:?}");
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
        assert!(failed.stdout.is_empty(), "{failed:?}");
        assert!(failed.stderr.contains(words), "{failed:?}");
    }
}

#[tokio::test]
async fn the_loop_logs_a_fatal_error_lives_on_heals_and_follows_departures() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let early = [mesh.start_pod(&cluster, "early").await];
    let late = [mesh.start_pod(&cluster, "late").await];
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
async fn while_consul_is_down_only_the_sweep_tries_again() {
    const PODS: usize = 8;
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let names: Vec<String> = (0..PODS).map(|n| format!("web-{n}")).collect();
    let tokens = each(&names, |name| mesh.start_pod(&cluster, name)).await;

    let down = Arc::new(AtomicBool::new(false));
    let is_down = down.clone();
    let proxy = stand_in(move |mut request| {
        let url = format!("http://{}{}", agent.address, request.uri());
        *request.uri_mut() = url.parse().unwrap();
        let is_down = is_down.load(SeqCst);
        async move {
            if is_down {
                return (500, "No cluster leader".into());
            }
            let answer = Http::new().send(request).await.unwrap();
            (answer.status().as_u16(), answer.into_body())
        }
    })
    .await;
    let running = mesh
        .reaper(&cluster)
        .var("CONSUL_HTTP_ADDR", &proxy.address.to_string())
        .var("RUST_LOG", "info,kube_steady::internal::pass=debug")
        .args(&["--grace", "0"])
        .spawn();
    let lines_with = |words: &[&str]| support::logs::lines_with(&running.0.log(), words);
    running.logs("pass ended").await;

    down.store(true, SeqCst);
    each(&names, |name| cluster.delete::<Pod>(name)).await;
    let pod_passes = || lines_with(&["pass ended", "/web-"]);
    eventually("each pod has had a pass", async || pod_passes() >= PODS).await;
    eventually("something has tried again", async || {
        lines_with(&["WARN", "No cluster leader"]) >= 2
    })
    .await;
    assert_eq!(lines_with(&["WARN", "key=Owner"]), 0);

    down.store(false, SeqCst);
    eventually("the tokens go", async || mesh.surviving(&tokens).await == 0).await;
    assert_eq!(pod_passes(), PODS);
}

#[tokio::test]
async fn rbac_fail_fast_prints_only_the_manifest_on_stdout_and_waits_if_asked() {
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
    assert!(waiting.0.log().contains("the cache is ready"));
    assert!(!waiting.0.log().contains("hunter2"));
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
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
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
    assert!(failed.stdout.is_empty(), "{failed:?}");
    assert_eq!(mesh.surviving(&gone).await, 0, "{failed:?}");
}

#[tokio::test]
async fn the_loop_names_a_missing_permission_before_it_is_needed() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let account = cluster.account::<Pod>(&["list", "watch"]).await;
    let running = mesh
        .reaper(&cluster)
        .kubeconfig(account.kubeconfig())
        .args(&["--probes", "127.0.0.1:0"])
        .spawn();
    running.logs(r#"verbs: ["get"]"#).await;
    crate::production::probe_until(&running.probes().await, "/readyz", 500).await;
}
