use std::time::Instant;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Secret;
use kube_steady::{Cache, ReadinessGate, testing::ControlPlane};
use serde_json::json;
use support::{Cluster, LONG, eventually, programs::kubectl_apply};

use crate::{quote, step};

pub async fn play(plane: &ControlPlane) -> Result<()> {
    let cluster = Cluster::named(plane, "shop").await;
    cluster.create::<Secret>("tls", json!({})).await;
    let client = plane.account([]).await?.client()?;

    let started = Instant::now();
    let secrets = Cache::<Secret>::builder(client)
        .namespaces(["shop"])
        .start();
    let error = secrets
        .ready(LONG)
        .await
        .err()
        .context("the cache was ready without the right to list")?;
    step(format!(
        "a reflector would wait for ever; the cache fails after {:.0?}:",
        started.elapsed()
    ));
    quote(&error);

    step("applying that manifest with kubectl");
    kubectl_apply(
        plane.kubeconfig(),
        &error.fix().context("the error has no fix")?.to_string(),
    )
    .await;
    let applied = Instant::now();
    eventually("the cache heals", async || {
        secrets.readiness().state().is_open()
    })
    .await;
    ensure!(
        secrets.get(&cluster.reference("tls"))?.is_some(),
        "the cache has healed, and lacks the Secret"
    );
    step(format!(
        "the same cache reads the Secret {:.1?} later, with no restart",
        applied.elapsed()
    ));
    Ok(())
}
