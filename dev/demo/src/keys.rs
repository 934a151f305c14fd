use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube_steady::testing::ControlPlane;
use serde_json::json;
use support::{
    Cluster,
    fdb::{CONFIG, Fdb, required_keys, spec},
};

use crate::{quote, side_by_side, step};

pub async fn play(plane: &ControlPlane) -> Result<()> {
    step("a FoundationDBCluster with TLS; no database and no kubelet run here");
    let fdb = Fdb::new(Cluster::on(plane).await, spec(true, true)).await;
    let (cluster, once) = (&fdb.0, fdb.operator("0").args(&["--once"]));
    let pass = async || {
        let output = once.output().await.expect_code(0);
        fdb.make_pods_ready().await;
        output
    };
    let frozen = async || {
        let data = cluster.data(CONFIG).await;
        cluster
            .list::<Pod>()
            .await
            .iter()
            .filter(|pod| required_keys(pod).iter().any(|key| !data.contains_key(key)))
            .count()
    };
    pass().await;

    step("naive: the CA leaves the spec, so ca-file leaves the ConfigMap");
    cluster
        .patch::<ConfigMap>(CONFIG, json!({"data": {"ca-file": null}}))
        .await;
    let naive = frozen().await;
    pass().await;

    step("steady: the same edit, with the example fdb_config");
    fdb.set_spec(spec(false, false)).await;
    let mut ours = 0;
    while !fdb.is_reconciled().await {
        let output = pass().await;
        ours = ours.max(frozen().await);
        let stages = output.stderr.lines().filter_map(|line| {
            line[line.find("entering stage")?..]
                .split(" cluster=")
                .next()
        });
        stages
            .chain(
                output
                    .stdout
                    .lines()
                    .filter(|line| line.contains("ca-file"))
                    .map(str::trim),
            )
            .for_each(quote);
    }
    side_by_side(&[(
        "pods whose volume would freeze",
        format!("{naive} of 2"),
        format!("{ours} of 2"),
    )]);
    ensure!(
        ours == 0 && !cluster.data(CONFIG).await.contains_key("ca-file"),
        "ca-file went too early, or not at all"
    );
    Ok(())
}
