//! An operator for Apps as it is usually written: a stock `Controller` that trusts its caches.
#![allow(
    clippy::disallowed_methods,
    reason = "this code plays a naive controller"
)]

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::{
        Controller, WatchStreamExt,
        controller::Action,
        reflector::{self, Store},
        watcher,
    },
};
use serde_json::{from_value, json};
use support::apps::App;

/// How soon it looks again at an App whose pods are not all there.
pub const RECHECK: Duration = Duration::from_millis(500);

struct Context {
    pods: Api<Pod>,
    cached_pods: Store<Pod>,
    services: Api<Service>,
}

/// Runs until it is dropped, in a namespace that has one App.
pub async fn run(client: Client, namespace: String) {
    let (cached_pods, writer) = reflector::store();
    let context = Context {
        pods: Api::namespaced(client.clone(), &namespace),
        cached_pods,
        services: Api::namespaced(client.clone(), &namespace),
    };
    let pod_events = watcher(context.pods.clone(), Default::default()).reflect(writer);
    let controller = Controller::new(Api::namespaced(client, &namespace), Default::default())
        .owns(context.services.clone(), Default::default())
        .run(
            reconcile,
            |_, _, _| Action::requeue(RECHECK),
            Arc::new(context),
        );
    tokio::join!(pod_events.count(), controller.count());
}

async fn reconcile(app: Arc<App>, context: Arc<Context>) -> kube::Result<Action> {
    let name = app.name_any();
    let owners = [app.controller_owner_ref(&())];

    match (app.spec.port, context.services.get_opt(&name).await?) {
        (Some(port), None) => {
            let service = json!({
                "metadata": {"name": name, "ownerReferences": owners},
                "spec": {"ports": [{"port": port}]},
            });
            context
                .services
                .create(&Default::default(), &from_value(service).unwrap())
                .await?;
        }
        (None, Some(_)) => drop(context.services.delete(&name, &Default::default()).await?),
        _ => {}
    }

    context.cached_pods.wait_until_ready().await.unwrap();
    let missing = usize::from(app.spec.workers).saturating_sub(context.cached_pods.len());
    if missing == 0 {
        return Ok(Action::await_change());
    }
    let pod = json!({
        "metadata": {"generateName": format!("{name}-worker-"), "ownerReferences": owners},
        "spec": {"containers": [{"name": "worker", "image": app.spec.image}]},
    });
    let pod: Pod = from_value(pod).unwrap();
    for _ in 0..missing {
        context.pods.create(&Default::default(), &pod).await?;
    }
    Ok(Action::requeue(RECHECK))
}
