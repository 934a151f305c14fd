//! The operator: children, a finalizer, status and Events.

use std::sync::Arc;

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Pod, Secret, Service},
};
use kube::{
    Api, Client, ResourceExt,
    api::{PartialObjectMeta, Patch, PatchParams},
    runtime::{controller::Action, reflector::ObjectRef},
};
use kube_steady::{
    Cache, Driver, Error, Operator, Report, Result,
    children::Children,
    write::{Cleanup, Finalizer, StatusWriter, Writer},
};
use serde_json::json;

use super::app::{self, App};

/// The ConfigMap in which all the Apps of a namespace list their images.
const DIRECTORY: &str = "app-directory";

struct Context {
    client: Client,
    children: Children<App>,
    secrets: Cache<PartialObjectMeta<Secret>>,
    directories: Cache<ConfigMap>,
    config_maps: Writer<ConfigMap>,
    finalizer: Finalizer<App>,
    status: StatusWriter<App>,
}

pub fn add_to(operator: &Operator) {
    let children = operator.children().kind::<Deployment>().kind::<Service>();
    let only_directories = format!("metadata.name={DIRECTORY}");
    let context = Context {
        client: operator.client(),
        children: children.kind::<ConfigMap>().kind::<Pod>().start(),
        secrets: operator.cache().start(),
        directories: operator.cache().fields(only_directories).start(),
        config_maps: operator.writer(["get", "create", "patch"]),
        finalizer: operator.finalizer("steady.example.com/directory"),
        status: operator.status().observed_generation(true),
    };
    // An App also runs again when a Secret or a directory that it has read changes.
    let driver = Driver::new(&operator.cache::<App>().start()).children(&context.children);
    operator.drive(driver, reconcile, Arc::new(context));
}

async fn reconcile(app: Arc<App>, context: Arc<Context>) -> Result<Action> {
    let apply = async |app: Arc<App>| apply(&app, &context).await;
    let cleanup = async |app: Arc<App>| {
        unlist(&app, &context).await?;
        Ok(Cleanup::Done)
    };
    let outcome = context.finalizer.reconcile(&app, apply, cleanup).await;
    context.status.record(&app, "Reconciled", &outcome).await?;
    Ok(outcome?.action())
}

async fn apply(app: &App, context: &Context) -> Result<Report> {
    let directory = context.directories.get(&directory_of(app))?;
    let entries = directory.as_ref().and_then(|it| it.data.as_ref());
    if entries.and_then(|it| it.get(&app.name_any())) != Some(&app.spec.image) {
        list(app, context).await?;
    }

    let secret = secret_of(app).map(|it| context.secrets.get(&it));
    let secret_version = secret
        .transpose()?
        .flatten()
        .and_then(|it| it.resource_version());
    let desired = app::children(app, secret_version)?;
    context.children.reconcile(app, desired).await
}

/// Sets the App's key in the directory. Each App is the field manager of its own key.
async fn list(app: &App, context: &Context) -> Result<()> {
    let directory = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": DIRECTORY}, "data": {app.name_any(): app.spec.image}});
    let manager = PatchParams::apply(&app.uid().unwrap_or_default()).force();
    let api =
        Api::<ConfigMap>::namespaced(context.client.clone(), &app.namespace().unwrap_or_default());
    let applied = api
        .patch_metadata(DIRECTORY, &manager, &Patch::Apply(directory))
        .await;
    applied
        .map(drop)
        .map_err(|error| Error::from_kube("update the directory", error))
}

/// Removes the App's key. The directory is read from the API server first, since the cache may be stale.
async fn unlist(app: &App, context: &Context) -> Result<()> {
    let writer = &context.config_maps;
    if let Some(directory) = writer.observe(&directory_of(app)).await? {
        writer
            .patch(directory, json!({"data": {app.name_any(): null}}))
            .await?
            .into_result()?;
    }
    Ok(())
}

fn directory_of(app: &App) -> ObjectRef<ConfigMap> {
    ObjectRef::new(DIRECTORY).within(&app.namespace().unwrap_or_default())
}

fn secret_of(app: &App) -> Option<ObjectRef<PartialObjectMeta<Secret>>> {
    Some(ObjectRef::new(app.spec.secret.as_ref()?).within(&app.namespace()?))
}
