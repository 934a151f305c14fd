use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube_steady::{pods::Pods, testing::ControlPlane, tokens::TokenReaper};
use support::{
    Cluster, each,
    vault::{Mount, VaultServer, clean_by_hand},
};

use crate::{quote, side_by_side, step};

const EACH: usize = 10;
const DELETED: usize = 6;

pub async fn play(plane: &ControlPlane) -> Result<()> {
    step("starting Vault, and a second cluster that uses it too");
    let (vault, other) = tokio::join!(VaultServer::dev(), ControlPlane::start());
    let other = other?;
    let naive = round(plane, &other, &vault, "naive").await?;
    let ours = round(plane, &other, &vault, "steady").await?;
    let row = |what, naive, ours, of| (what, format!("{naive} of {of}"), format!("{ours} of {of}"));
    side_by_side(&[
        row(
            "live pods' tokens revoked",
            naive.0,
            ours.0,
            2 * EACH - DELETED,
        ),
        row("orphaned tokens left", naive.1, ours.1, DELETED),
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
async fn round(
    plane: &ControlPlane,
    other: &ControlPlane,
    vault: &VaultServer,
    who: &str,
) -> Result<(usize, usize)> {
    step(format!(
        "{who}: {EACH} pods log in from each cluster, and {DELETED} of ours are deleted"
    ));
    let (here, there) = (Cluster::on(plane).await, Cluster::on(other).await);
    let (ours, theirs) = (
        Mount::new(vault, &[&here]).await,
        Mount::new(vault, &[&there]).await,
    );
    let mut live = Vec::new();
    for (mount, cluster) in [(&ours, &here), (&theirs, &there)] {
        let start = async |n| mount.start_pod(cluster, &format!("web-{n}")).await;
        live.extend(each(0..EACH, start).await);
    }
    let orphans: Vec<String> = live.drain(..DELETED).collect();
    each(0..DELETED, async |n| {
        here.delete::<Pod>(&format!("web-{n}")).await
    })
    .await;

    step(format!(
        "{who}: by mistake it is given the auth mounts of both clusters"
    ));
    let mounts = [&ours.name, &theirs.name];
    if who == "naive" {
        for mount in mounts {
            clean_by_hand(&here.client, vault, mount, 1).await;
        }
    } else {
        let pods = Pods::builder(here.client.clone()).start();
        let reaper = TokenReaper::new(vault.client().tokens(mounts), pods).grace(Duration::ZERO);
        if let Err(error) = reaper.sweep().await {
            quote(error);
        }
    }
    Ok((
        live.len() - vault.surviving(&live).await,
        vault.surviving(&orphans).await,
    ))
}
