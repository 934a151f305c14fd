//! The operators on stock kube-runtime, and the plumbing that they share.
//!
//! They take their parent from the `Controller`'s cache, as is usual, and read their children live,
//! so that each has only the bug of its row.

pub mod crash;
pub mod stale;
pub mod unobserved;

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture};
use k8s_openapi::api::apps::v1::StatefulSet;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::Patch,
    runtime::{Controller, controller::Action, reflector::ObjectRef, watcher},
};
use serde_json::{Value, json};
use support::cluster::Kind;

use crate::database::{Database, NAME};

const RETRY: Duration = Duration::from_millis(200);

/// An operator under construction.
struct Stock {
    client: Client,
    controller: Controller<Database>,
}

/// One reconcile's parent, as cached, and its way to the server.
struct Pass {
    client: Client,
    database: Arc<Database>,
}

impl Stock {
    fn new(client: Client) -> Self {
        let databases = Api::default_namespaced(client.clone());
        Self {
            controller: Controller::new(databases, watcher::Config::default()),
            client,
        }
    }

    /// Reconciles the parent whenever a child of this kind changes.
    fn watching<K: Kind + Send + 'static>(mut self) -> Self {
        let parent = |child: K| Some(ObjectRef::new(NAME).within(&child.namespace()?));
        let children = Api::default_namespaced(self.client.clone());
        let config = watcher::Config::default().labels(&format!("database={NAME}"));
        self.controller = self.controller.watches(children, config, parent);
        self
    }

    fn run<F>(self, reconcile: fn(Pass) -> F) -> BoxFuture<'static, ()>
    where
        F: Future<Output = kube::Result<()>> + Send + 'static,
    {
        let reconcile = move |database, client: Arc<Client>| async move {
            let client = Client::clone(&client);
            reconcile(Pass { client, database }).await?;
            Ok::<_, kube::Error>(Action::await_change())
        };
        let retry = |_, _: &_, _| Action::requeue(RETRY);
        let results = self.controller.run(reconcile, retry, Arc::new(self.client));
        results.for_each(|_| async {}).boxed()
    }
}

impl Pass {
    fn api<K: Kind>(&self) -> Api<K> {
        Api::default_namespaced(self.client.clone())
    }

    async fn get<K: Kind>(&self, name: &str) -> kube::Result<Option<K>> {
        self.api().get_opt(name).await
    }

    /// Creates a child, unless one of its name exists.
    async fn ensure<K: Kind>(&self, child: Value) -> kube::Result<()> {
        let mut child: K = serde_json::from_value(child).map_err(kube::Error::SerdeError)?;
        if self.get::<K>(&child.name_any()).await?.is_none() {
            let owner = self.database.controller_owner_ref(&());
            child.owner_references_mut().extend(owner);
            self.api().create(&Default::default(), &child).await?;
        }
        Ok(())
    }

    async fn patch<K: Kind>(&self, name: &str, patch: Value) -> kube::Result<()> {
        let patch = Patch::Merge(patch);
        self.api::<K>()
            .patch(name, &Default::default(), &patch)
            .await?;
        Ok(())
    }

    /// Deletes the children of this kind whose ordinal is `first` or higher, and gives how many.
    async fn remove_from<K: Kind>(&self, first: i32) -> kube::Result<usize> {
        let mut removed = 0;
        for child in self.api::<K>().list(&Default::default()).await? {
            if ordinal(&child) >= first && child.meta().deletion_timestamp.is_none() {
                remove(&self.api::<K>(), &child.name_any()).await?;
                removed += 1;
            }
        }
        Ok(removed)
    }

    /// The phase in the parent's status. It is read live, so that a stale one adds no second bug.
    async fn phase(&self) -> kube::Result<String> {
        let database: Database = self.api().get(NAME).await?;
        Ok(database.status.unwrap_or_default().phase)
    }

    async fn set_phase(&self, phase: &str) -> kube::Result<()> {
        let patch = Patch::Merge(json!({"status": {"phase": phase}}));
        let databases = self.api::<Database>();
        databases
            .patch_status(NAME, &Default::default(), &patch)
            .await?;
        Ok(())
    }
}

/// Deletes an object, unless it is gone.
async fn remove<K: Kind>(api: &Api<K>, name: &str) -> kube::Result<()> {
    match api.delete(name, &Default::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        result => result.map(|_| ()),
    }
}

/// The number at the end of a pod's or a claim's name.
fn ordinal(child: &impl ResourceExt) -> i32 {
    let name = child.name_any();
    let digits = name.rsplit('-').next().unwrap_or_default();
    digits.parse().unwrap_or(0)
}

/// The size of the volumes in a StatefulSet's template.
fn template_size(set: &StatefulSet) -> Value {
    let template = &json!(set)["spec"]["volumeClaimTemplates"][0];
    template["spec"]["resources"]["requests"]["storage"].clone()
}
