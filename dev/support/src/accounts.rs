//! An operator whose children come from a second kind, on this crate and on stock kube-runtime.
//!
//! The ConfigMap `team` owns one ServiceAccount for each Secret in its namespace.

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, ServiceAccount};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        Controller, WatchStreamExt,
        controller::Action,
        reflector::{self, Store},
        watcher,
    },
};
use kube_steady::{
    Cache, Driver, Operator,
    children::{ChildSet, Children},
};

const ONLY_TEAM: &str = "metadata.name=team";

fn account_of(secret: &Secret) -> ServiceAccount {
    let mut account = ServiceAccount::default();
    account.metadata.name = secret.metadata.name.clone();
    account
}

/// It has no `confirm`, and declares no trigger on the Secrets.
pub async fn steady(client: Client, namespace: String) {
    type Context = (Cache<Secret>, Children<ConfigMap>);
    async fn reconcile(team: Arc<ConfigMap>, context: Arc<Context>) -> kube_steady::Result<Action> {
        let (secrets, children) = &*context;
        let desired = ChildSet::new().with_all(secrets.list()?.iter().map(|it| account_of(it)));
        Ok(children.reconcile(&team, desired).await?.action())
    }
    let operator = Operator::builder(client, "accounts")
        .namespaces([namespace])
        .build();
    let context = (
        operator.cache().start(),
        operator.children().kind::<ServiceAccount>().start(),
    );
    operator.drive(
        Driver::new(&operator.cache().fields(ONLY_TEAM).start()),
        reconcile,
        Arc::new(context),
    );
    operator.run_until(std::future::pending()).await.unwrap();
}

pub async fn stock(client: Client, namespace: String) {
    type Context = (Store<Secret>, Api<ServiceAccount>);
    async fn reconcile(team: Arc<ConfigMap>, context: Arc<Context>) -> kube::Result<Action> {
        let (secrets, accounts) = &*context;
        secrets.wait_until_ready().await.ok();
        let wanted = secrets.state();
        for secret in &wanted {
            let mut account = account_of(secret);
            account
                .owner_references_mut()
                .extend(team.controller_owner_ref(&()));
            accounts
                .patch(
                    &account.name_any(),
                    &PatchParams::apply("accounts"),
                    &Patch::Apply(&account),
                )
                .await?;
        }
        for account in accounts.list(&Default::default()).await? {
            if !account.owner_references().is_empty()
                && wanted.iter().all(|it| it.name_any() != account.name_any())
            {
                accounts
                    .delete(&account.name_any(), &Default::default())
                    .await?;
            }
        }
        Ok(Action::await_change())
    }
    let (secrets, writer) = reflector::store();
    let (changed, changes) = futures::channel::mpsc::unbounded();
    let watch = watcher(
        Api::<Secret>::namespaced(client.clone(), &namespace),
        Default::default(),
    )
    .default_backoff()
    .reflect(writer);
    let retry = |_, _: &_, _| Action::requeue(std::time::Duration::from_millis(200));
    let controller = Controller::new(
        Api::namespaced(client.clone(), &namespace),
        watcher::Config::default().fields(ONLY_TEAM),
    )
    .reconcile_all_on(changes)
    .run(
        reconcile,
        retry,
        Arc::new((secrets, Api::namespaced(client, &namespace))),
    );
    tokio::join!(
        watch.map(|_| changed.unbounded_send(())).count(),
        controller.count()
    );
}
