use anyhow::{Result, ensure};
use k8s_openapi::api::rbac::v1::Role;
use kube_steady::testing::{ControlPlane, Fault};
use support::{Cluster, each, hnc, naive};

use crate::{side_by_side, step};

const CHILDREN: usize = 20;
const ROLES: usize = 5;

pub async fn play(plane: &ControlPlane) -> Result<()> {
    hnc::install(plane).await;
    let org = Cluster::named(plane, "org").await;
    let children = each(0..CHILDREN, async |n| {
        hnc::child(&org, &format!("team-{n}")).await.ns
    })
    .await;
    each(0..ROLES, async |n| {
        org.create::<Role>(&format!("role-{n}"), hnc::role("pods"))
            .await
    })
    .await;
    let once = hnc::operator(plane).args(&["--once"]);
    once.output().await.expect_code(0);
    let (before, writes) = (hnc::copies(plane).await, hnc::writes_served(plane).await);
    step(format!(
        "the example propagate_rbac has copied {ROLES} Roles into {CHILDREN} namespaces"
    ));
    let damage = async || {
        let now = hnc::copies(plane).await;
        (
            hnc::writes_served(plane).await - writes,
            before
                .iter()
                .filter(|(place, was)| now.get(*place) != Some(was))
                .count(),
        )
    };

    step("steady: it restarts twice unable to list its sources, and twice able");
    let access = [
        kube_steady::Access::new("*", "namespaces", ["get", "list", "watch"]),
        kube_steady::Access::new("hnc.x-k8s.io", "*", ["*"]),
    ];
    let blind = plane.account(access).await?;
    for _ in 0..2 {
        once.clone()
            .kubeconfig(blind.kubeconfig())
            .output()
            .await
            .expect_code(1);
        once.output().await.expect_code(0);
    }
    let ours = damage().await;

    step("naive: it restarts once unable to list its sources, and once able");
    let (faults, client) = org.faulty();
    let _unable = faults.inject_once(Fault::Forbidden, |it| it.namespace() == Some("org"));
    for _ in 0..2 {
        naive::propagate(&client, "org", &children).await?;
    }
    let naive = damage().await;
    side_by_side(&[
        ("write requests", naive.0.to_string(), ours.0.to_string()),
        (
            "copies deleted",
            format!("{} of {}", naive.1, before.len()),
            format!("{} of {}", ours.1, before.len()),
        ),
    ]);
    ensure!(
        before.len() == ROLES * CHILDREN && ours == (0, 0),
        "the propagator wrote during a restart"
    );
    Ok(())
}
