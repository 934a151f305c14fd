//! `app_operator` as it is usually written on stock kube-runtime: the same children, finalizer,
//! status and Events, with every child applied on each pass.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future};
use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{ConfigMap, Pod, Secret, Service},
    },
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, PartialObjectMeta, Patch, PatchParams},
    runtime::{
        Controller, WatchStreamExt,
        controller::{self, Action},
        events::{Event, EventType, Recorder},
        finalizer::{self, finalizer},
        reflector::{self, ObjectRef, Store},
        watcher,
    },
};
use serde_json::{Value, json};

use super::{App, app};
use crate::cluster::Kind;

const NAME: &str = "app-operator";
const DIRECTORY: &str = "app-directory";
const FINALIZER: &str = "steady.example.com/directory";

/// A worker has its App's UID under this label.
const WORKER_OF: &str = "steady.example.com/worker-of";

const RETRY: Duration = Duration::from_millis(200);

/// `Operator` gives its drivers the same.
const CONCURRENCY: u16 = 16;

/// Where the operator counts an App's workers.
#[derive(Clone, Copy, PartialEq)]
pub enum Count {
    /// In a list from the server, on each pass.
    Live,
    /// In a reflector, which may not have the ones that it has just made.
    Cached,
}

struct Context {
    client: Client,
    recorder: Recorder,
    cached_pods: Option<Store<Pod>>,
}

/// Runs the operator in one namespace or in all, until it is dropped.
pub async fn run(client: Client, namespace: Option<String>, count: Count) {
    fn api<K: Kind>(client: &Client, namespace: &Option<String>) -> Api<K> {
        match namespace {
            Some(namespace) => Api::namespaced(client.clone(), namespace),
            None => Api::all(client.clone()),
        }
    }
    let all = watcher::Config::default;
    let workers = all().labels(WORKER_OF);
    let controller = Controller::new(api::<App>(&client, &namespace), all());
    let apps = controller.store();
    let users_of = move |secret: PartialObjectMeta<Secret>| {
        let mut apps = apps.state();
        apps.retain(|it| it.namespace() == secret.namespace());
        apps.retain(|it| it.spec.secret == secret.metadata.name);
        Vec::from_iter(apps.iter().map(|it| ObjectRef::from_obj(&**it)))
    };
    let controller = controller
        .with_config(controller::Config::default().concurrency(CONCURRENCY))
        .owns(api::<Deployment>(&client, &namespace), all())
        .owns(api::<Service>(&client, &namespace), all())
        .owns(api::<ConfigMap>(&client, &namespace), all())
        .owns(api::<Pod>(&client, &namespace), workers.clone())
        .watches(api(&client, &namespace), all(), users_of);

    let (pods, writer) = reflector::store();
    let reflecting = async {
        if count == Count::Cached {
            let events = watcher(api::<Pod>(&client, &namespace), workers);
            events.default_backoff().reflect(writer).count().await;
        }
    };
    let context = Context {
        client: client.clone(),
        recorder: Recorder::new(client.clone(), NAME.into()),
        cached_pods: (count == Count::Cached).then_some(pods),
    };
    let retry = |_, _: &_, _| Action::requeue(RETRY);
    let results = controller.run(reconcile, retry, Arc::new(context));
    future::join(results.count(), reflecting).await;
}

async fn reconcile(
    app: Arc<App>,
    context: Arc<Context>,
) -> Result<Action, finalizer::Error<kube::Error>> {
    let apps = context.api::<App>(&app);
    let handle = |event| async {
        match event {
            finalizer::Event::Apply(app) => {
                let outcome = context.apply_all(&app).await;
                context.record(&app, &outcome).await?;
                outcome?;
            }
            finalizer::Event::Cleanup(app) => context.list(&app, json!({})).await?,
        }
        Ok(Action::await_change())
    };
    finalizer(&apps, FINALIZER, app, handle).await
}

impl Context {
    fn api<K: Kind>(&self, app: &App) -> Api<K> {
        Api::namespaced(self.client.clone(), &app.namespace().unwrap())
    }

    async fn apply_all(&self, app: &App) -> kube::Result<()> {
        self.list(app, json!({app.name_any(): app.spec.image}))
            .await?;
        let mut secret_version = None;
        if let Some(name) = &app.spec.secret {
            let secret = self.api::<Secret>(app).get_metadata_opt(name).await?;
            secret_version = secret.and_then(|it| it.resource_version());
        }
        let deployment = app::deployment(app, secret_version).unwrap();
        self.set(app, app::config_map(app).unwrap()).await?;
        self.set(app, Some(deployment)).await?;
        self.set(app, app::service(app).unwrap()).await?;
        self.scale_workers(app).await
    }

    /// Each App is the field manager of its own key in the directory.
    async fn list(&self, app: &App, data: Value) -> kube::Result<()> {
        let directory = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": DIRECTORY},
            "data": data,
        });
        let params = PatchParams::apply(&format!("{NAME}/{}", app.name_any())).force();
        let maps = self.api::<ConfigMap>(app);
        maps.patch(DIRECTORY, &params, &Patch::Apply(directory))
            .await?;
        Ok(())
    }

    /// Applies the child that has the App's name, or deletes it.
    async fn set<K: Kind>(&self, app: &App, child: Option<K>) -> kube::Result<()> {
        let Some(mut child) = child else {
            return self.delete::<K>(app, &app.name_any()).await;
        };
        let owner = app.controller_owner_ref(&());
        child.owner_references_mut().extend(owner);
        let params = PatchParams::apply(NAME).force();
        let api = self.api::<K>(app);
        api.patch(&app.name_any(), &params, &Patch::Apply(child))
            .await?;
        Ok(())
    }

    async fn delete<K: Kind>(&self, app: &App, name: &str) -> kube::Result<()> {
        match self.api::<K>(app).delete(name, &Default::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            result => result.map(drop),
        }
    }

    async fn scale_workers(&self, app: &App) -> kube::Result<()> {
        let api = self.api::<Pod>(app);
        let uid = app.uid().unwrap();
        let mut pods: Vec<Pod> = match &self.cached_pods {
            Some(store) => {
                store.wait_until_ready().await.unwrap();
                store.state().iter().map(|it| Pod::clone(it)).collect()
            }
            None => {
                let params = ListParams::default().labels(&format!("{WORKER_OF}={uid}"));
                api.list(&params).await?.items
            }
        };
        pods.retain(|it| it.labels().get(WORKER_OF) == Some(&uid));
        pods.retain(|it| it.metadata.deletion_timestamp.is_none());
        pods.sort_by_key(|it| it.creation_timestamp());

        let wanted = usize::from(app.spec.workers);
        for surplus in pods.iter().skip(wanted) {
            self.delete::<Pod>(app, &surplus.name_any()).await?;
        }
        let mut worker = app::worker(app).unwrap();
        worker.labels_mut().insert(WORKER_OF.into(), uid);
        let owner = app.controller_owner_ref(&());
        worker.owner_references_mut().extend(owner);
        for _ in pods.len()..wanted {
            api.create(&Default::default(), &worker).await?;
        }
        Ok(())
    }

    /// Writes the status if it has changed, and an Event if the condition has turned.
    async fn record(&self, app: &App, outcome: &kube::Result<()>) -> kube::Result<()> {
        let (status, reason, type_) = match outcome {
            Ok(()) => ("True", "Reconciled", EventType::Normal),
            Err(_) => ("False", "Failed", EventType::Warning),
        };
        let generation = app.metadata.generation;
        let condition = app.status.as_ref().and_then(|it| it.conditions.first());
        let unturned = condition.filter(|it| it.status == status);
        if unturned.is_some_and(|it| it.observed_generation == generation) {
            return Ok(());
        }
        let since = unturned.map_or_else(Timestamp::now, |it| it.last_transition_time.0);
        let patch = json!({"status": {"observedGeneration": generation, "conditions": [{
            "type": "Reconciled",
            "status": status,
            "reason": reason,
            "message": outcome.as_ref().err().map(ToString::to_string).unwrap_or_default(),
            "observedGeneration": generation,
            "lastTransitionTime": since.to_string(),
        }]}});
        let apps = self.api::<App>(app);
        apps.patch_status(&app.name_any(), &Default::default(), &Patch::Merge(patch))
            .await?;
        if unturned.is_none() {
            let event = Event {
                type_,
                reason: reason.into(),
                note: None,
                action: "Reconcile".into(),
                secondary: None,
            };
            self.recorder.publish(&event, &app.object_ref(&())).await?;
        }
        Ok(())
    }
}
