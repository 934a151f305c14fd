//! An operator for a cluster-scoped `Tenant`. It gives each tenant a directory on disk, and a
//! namespace with a quota for each of its environments.
//!
//! Run it as `tenants ROOT`, where `ROOT` is to hold the directories.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context as _;
use k8s_openapi::{
    api::core::v1::{Namespace, ResourceQuota, ResourceQuotaSpec},
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::Condition},
};
use kube::{Client, CustomResource, ResourceExt, runtime::controller::Action};
use kube_steady::{
    Driver, Error, ErrorKind, Operator, Report, Result,
    children::{ChildSet, Children},
    write::{Cleanup, Finalizer, StatusWriter},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[cfg(test)]
mod tests;

#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(group = "example.com", version = "v1", kind = "Tenant")]
#[kube(status = "TenantStatus")]
struct TenantSpec {
    /// The most pods that each environment may have, by its name.
    pods: BTreeMap<String, u32>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
struct TenantStatus {
    #[serde(default)]
    conditions: Vec<Condition>,
}

struct Context {
    root: PathBuf,
    children: Children<Tenant>,
    finalizer: Finalizer<Tenant>,
    status: StatusWriter<Tenant>,
}

fn desired(tenant: &Tenant) -> ChildSet {
    let mut namespaces = Vec::new();
    let mut quotas = Vec::new();
    for (environment, pods) in &tenant.spec.pods {
        let name = format!("{}-{environment}", tenant.name_any());

        let mut namespace = Namespace::default();
        namespace.metadata.name = Some(name.clone());
        namespaces.push(namespace);

        let mut quota = ResourceQuota::default();
        quota.metadata.name = Some("tenant".into());
        quota.metadata.namespace = Some(name);
        quota.spec = Some(ResourceQuotaSpec {
            hard: Some([("pods".into(), Quantity(pods.to_string()))].into()),
            ..Default::default()
        });
        quotas.push(quota);
    }
    ChildSet::new().with_all(namespaces).then().with_all(quotas)
}

fn disk_error(verb: &str, directory: &Path, cause: io::Error) -> Error {
    let message = format!("cannot {verb} {}", directory.display());
    Error::new(ErrorKind::Unavailable, message).with_source(cause)
}

async fn apply(tenant: &Tenant, context: &Context) -> Result<Report> {
    let directory = context.root.join(tenant.name_any());
    fs::create_dir_all(&directory).map_err(|cause| disk_error("create", &directory, cause))?;
    context.children.reconcile(tenant, desired(tenant)).await
}

async fn cleanup(tenant: &Tenant, context: &Context) -> Result<Cleanup> {
    let directory = context.root.join(tenant.name_any());
    match fs::remove_dir_all(&directory) {
        Ok(()) => Ok(Cleanup::Done),
        // A cleanup runs again if the operator dies before it has removed the finalizer.
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Cleanup::Done),
        Err(cause) => Err(disk_error("remove", &directory, cause)),
    }
}

async fn reconcile(tenant: Arc<Tenant>, context: Arc<Context>) -> Result<Action> {
    let apply = async |tenant: Arc<Tenant>| apply(&tenant, &context).await;
    let cleanup = async |tenant: Arc<Tenant>| cleanup(&tenant, &context).await;
    let outcome = context.finalizer.reconcile(&tenant, apply, cleanup).await;
    context.status.record(&tenant, "Ready", &outcome).await?;
    Ok(outcome?.action())
}

fn operator(client: Client, root: &Path) -> Operator {
    let operator = Operator::builder(client, "tenants").build();
    let tenants = operator.cache::<Tenant>().start();
    let children = operator
        .children()
        .kind::<Namespace>()
        .kind::<ResourceQuota>()
        .start();
    let driver = Driver::new(&tenants).children(&children);
    let context = Context {
        root: root.to_owned(),
        children,
        finalizer: operator.finalizer("example.com/directory"),
        status: operator.status(),
    };
    operator.drive(driver, reconcile, Arc::new(context));
    operator
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let root = std::env::args_os().nth(1).context("usage: tenants ROOT")?;
    let client = Client::try_default().await?;
    Ok(operator(client, root.as_ref()).run().await?)
}
