use std::time::Instant;

use anyhow::{Result, ensure};
use kube_steady::{consul::Login, testing::ControlPlane};
use serde_json::json;
use support::{
    Cluster,
    consul::{Datacenter, Mesh, jwt},
};

use crate::{side_by_side, step};

const LOGINS: usize = 40;

pub async fn play(plane: &ControlPlane) -> Result<()> {
    step("starting three Consul servers, and a client agent that talks to a follower");
    let (cluster, datacenter) = (Cluster::on(plane).await, Datacenter::start().await);
    let (agent, jwt) = (&datacenter.client, jwt(&cluster, None).await);
    let (mesh, consul) = (
        Mesh::new(agent, &cluster, 2 * LOGINS / 10).await,
        agent.client(),
    );

    step(format!(
        "{LOGINS} logins each way, each followed at once by a call to the agent"
    ));
    let (mut refused, mut waits) = ([0, 0], [Vec::new(), Vec::new()]);
    for way in [0, 1].into_iter().flat_map(|way| [way; LOGINS]) {
        let started = Instant::now();
        let secret = match way {
            0 => mesh.login(&jwt, json!({})).await.1,
            _ => consul
                .login(Login::new(mesh.method(), &jwt))
                .await?
                .expose_secret()
                .to_owned(),
        };
        waits[way].push(started.elapsed());
        refused[way] += usize::from(!agent.accepts(&secret).await);
    }
    let [naive, ours] =
        waits.map(|mut waits| format!("{:.0?}", waits.select_nth_unstable(LOGINS / 2).1));
    side_by_side(&[
        (
            "refused, and so for the next 30 s",
            format!("{} of {LOGINS}", refused[0]),
            format!("{} of {LOGINS}", refused[1]),
        ),
        ("median time of a login", naive, ours),
    ]);
    ensure!(
        refused[1] == 0,
        "{} tokens were refused behind the barrier",
        refused[1]
    );
    Ok(())
}
