//! Operators whose bug is in what they decide, which no library changes.

use futures::future::BoxFuture;
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{ConfigMap, Pod},
};
use kube::Client;
use kube_steady::{
    Reason, Report, Result,
    children::Kind,
    write::{StatusUpdate, StatusWriter},
};

use super::{Pass, child, run};
use crate::database::{Database, NAME, config_map, pod, stateful_set};

/// It writes a changed config, and only then notes that the pod must restart.
pub fn marks_out_of_sync_after_writing_config(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> Result<Report> {
        let config = child::<ConfigMap>(config_map(&pass.database.spec.config));
        let report = pass.own([config, child::<Pod>(pod(0))]).await?;
        if report.count(Reason::Updated) > 0 {
            set_phase(&pass, "OutOfSync").await?;
        }
        let status = live_parent(&pass).await?.and_then(|it| it.status);
        if status.is_some_and(|it| it.phase == "OutOfSync") {
            pass.remove::<Pod>("node-0").await?;
        }
        set_phase(&pass, "InSync").await?;
        Ok(report)
    }
    let kinds = [Kind::of::<ConfigMap>(), Kind::of::<Pod>()];
    run(client, kinds, reconcile)
}

/// It refuses to scale down, so it stays at the highest number that it has seen.
pub fn never_scales_down(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> Result<Report> {
        let sets = pass.tools.children.list::<StatefulSet>(&pass.database)?;
        let current = sets.into_iter().filter_map(|set| set.spec?.replicas);
        let replicas = current.fold(pass.database.spec.replicas, i32::max);
        let set = stateful_set(NAME, replicas, "1Gi");
        pass.own([child::<StatefulSet>(set)]).await
    }
    run(client, [Kind::of::<StatefulSet>()], reconcile)
}

/// It refuses to scale to zero, so it stays at the last number that it saw before.
pub fn ignores_zero_replicas(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> Result<Report> {
        let replicas = pass.database.spec.replicas;
        if replicas == 0 {
            return Ok(Report::default());
        }
        pass.own((0..replicas).map(pod).map(child::<Pod>)).await
    }
    run(client, [Kind::of::<Pod>()], reconcile)
}

/// The phase is read live, so that a stale one adds no second bug.
async fn live_parent(pass: &Pass) -> Result<Option<Database>> {
    let writer = pass.writer::<Database>();
    let observed = writer.observe(&pass.reference(NAME)).await?;
    Ok(observed.map(|it| it.into_inner()))
}

async fn set_phase(pass: &Pass, phase: &str) -> Result<()> {
    let Some(database) = live_parent(pass).await? else {
        return Ok(());
    };
    let status = StatusWriter::new(pass.tools.client.clone());
    let update = StatusUpdate::new().field("phase", phase);
    status.set(&database, update).await
}
