use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube_steady::{
    ReadinessGate,
    pods::Pods,
    testing::{ControlPlane, Fault, Faults},
    tokens::TokenReaper,
};
use serde_json::json;
use support::{
    Cluster, LONG,
    consul::{Agent, Mesh},
    each, naive,
};

use crate::{side_by_side, step};

const EARLY: usize = 80;
const DELETED: usize = 30;
const LATE: usize = 40;

pub async fn play(plane: &ControlPlane) -> Result<()> {
    step("starting Consul");
    let agent = Agent::dev(json!({})).await;
    let (naive, ours) = (
        round(plane, &agent, "naive").await?,
        round(plane, &agent, "steady").await?,
    );
    let live = EARLY - DELETED + LATE;
    side_by_side(&[
        (
            "live pods' tokens revoked",
            format!("{} of {live}", naive.0),
            format!("{} of {live}", ours.0),
        ),
        (
            "orphaned tokens left",
            format!("{} of {DELETED}", naive.1),
            format!("{} of {DELETED}", ours.1),
        ),
    ]);
    ensure!(
        ours == (0, 0),
        "the reaper lost {} live tokens, and left {} orphans",
        ours.0,
        ours.1
    );
    Ok(())
}

/// The same story for each cleaner: how many live tokens it lost, and how many orphans it left.
async fn round(plane: &ControlPlane, agent: &Agent, who: &str) -> Result<(usize, usize)> {
    let cluster = Cluster::named(plane, who).await;
    let mesh = Mesh::new(agent, &cluster, (EARLY + LATE).div_ceil(10)).await;
    step(format!(
        "{who}: {EARLY} pods log in, and {DELETED} of them are deleted"
    ));
    let mut live = each(0..EARLY, async |n| {
        mesh.start_pod(&cluster, &format!("early-{n}")).await
    })
    .await;
    let orphans: Vec<String> = live.drain(..DELETED).collect();
    each(0..DELETED, async |n| {
        cluster.delete::<Pod>(&format!("early-{n}")).await
    })
    .await;

    let faults = Faults::new();
    let (client, store) = (
        faults.client(cluster.client.clone()),
        faults.store(mesh.store()),
    );
    let _stale = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
    let about_to_list_tokens = faults.inject(Fault::Pause, |it| it.is("list", "tokens"));
    let latecomers = async {
        about_to_list_tokens.reached().await;
        step(format!(
            "{who}: it has seen the pods; {LATE} more log in before it lists tokens"
        ));
        live.extend(
            each(0..LATE, async |n| {
                mesh.start_pod(&cluster, &format!("late-{n}")).await
            })
            .await,
        );
        drop(about_to_list_tokens);
        Ok(())
    };
    let clean = async {
        if who == "naive" {
            return naive::clean_tokens(&client, &cluster.ns, &store).await;
        }
        let pods = Pods::builder(client.clone())
            .namespaces([&cluster.ns])
            .start();
        pods.ready(LONG).await?;
        let report = TokenReaper::new(&store, pods)
            .grace(Duration::ZERO)
            .sweep()
            .await?;
        step(format!(
            "{who}: {}",
            report.to_string().lines().next().unwrap_or_default()
        ));
        Ok(())
    };
    tokio::try_join!(clean, latecomers)?;
    Ok((
        live.len() - mesh.surviving(&live).await,
        mesh.surviving(&orphans).await,
    ))
}
