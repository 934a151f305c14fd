//! The reconcile, and the pieces that it uses.

use std::{cmp::Ordering, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    batch::v1::Job,
    core::v1::{ConfigMap, PersistentVolumeClaim, Secret},
    rbac::v1::Role,
};
use kube::{
    ResourceExt,
    discovery::Scope,
    runtime::{controller::Action, reflector::ObjectRef},
};
use kube_steady::{
    Cache, Driver, Error, Operator, Report,
    children::{Children, Kind},
    write::{Cleanup, Events, Finalizer, StatusUpdate, StatusWriter, Writer},
};
use serde_json::json;
use tokio::{fs, io::AsyncReadExt};

use crate::database::{Database, DatabaseStatus, service_monitors};

struct Pieces {
    children: Children<Database>,
    claims: Cache<PersistentVolumeClaim>,
    claim_writer: Writer<PersistentVolumeClaim>,
    finalizer: Finalizer<Database>,
    status: StatusWriter<Database>,
    events: Events<Database>,
    store: PathBuf,
}

fn monitors() -> Kind {
    Kind::dynamic(&service_monitors(), Scope::Namespaced)
}

pub fn add_to(operator: &Operator, store: PathBuf) {
    let databases = operator.cache::<Database>().start();
    let children = operator
        .children()
        .kind::<Secret>()
        .kind::<ConfigMap>()
        .kind::<Role>()
        .kind::<Job>()
        .kind_with(Kind::of::<StatefulSet>().recreate(true))
        .kind_with(monitors())
        .start();
    let driver = Driver::new(&databases).children(&children);
    let pieces = Pieces {
        children,
        claims: operator.cache().labels("database").start(),
        claim_writer: operator.writer(["get", "patch"]),
        finalizer: operator.finalizer("steady.example.com/user"),
        status: operator.status(),
        events: operator.events(),
        store,
    };
    operator.drive(driver, reconcile, Arc::new(pieces));
}

async fn reconcile(database: Arc<Database>, pieces: Arc<Pieces>) -> Result<Action> {
    let cleanup = async |database: Arc<Database>| {
        let user = pieces.user_of(&database);
        if fs::try_exists(&user).await? {
            fs::remove_file(user).await?;
        }
        Ok(Cleanup::Done)
    };
    let outcome = pieces
        .finalizer
        .reconcile(&database, async |it| pieces.apply(&it).await, cleanup)
        .await;
    let set = pieces
        .children
        .get::<StatefulSet>(&database, &database.name_any())
        .await?;
    let ready = set
        .and_then(|it| it.status?.ready_replicas)
        .unwrap_or_default();
    let update = StatusUpdate::new()
        .outcome("Reconciled", &outcome)
        .edit(move |status: &mut DatabaseStatus| status.ready_replicas = ready);
    let update = match ready < database.spec.replicas {
        true => update
            .condition("Degraded", true, "ReplicasMissing", "")
            .without_event("Degraded"),
        false => update.remove_condition("Degraded"),
    };
    pieces.status.set(&database, update).await?;
    Ok(outcome?.action())
}

impl Pieces {
    async fn apply(&self, database: &Database) -> Result<Report> {
        let too_small = self.claims_to_grow(database)?;
        let is_monitored = self.children.is_served(database, &monitors())?;
        let report = self
            .children
            .reconcile(
                database,
                database.children(&new_password().await?, is_monitored)?,
            )
            .await?;
        for claim in too_small {
            self.grow(&claim, database).await?;
        }

        if !fs::try_exists(&self.store).await? {
            return Err(Error::blocked(
                "StoreNotProvisioned",
                "the store of users does not exist yet",
                Duration::from_secs(2),
            )
            .into());
        }
        let secret = self
            .children
            .get::<Secret>(database, &database.name_any())
            .await?;
        if let Some(password) = secret.and_then(|it| it.data?.remove("PASSWORD"))
            && fs::read(self.user_of(database)).await.ok().as_ref() != Some(&password.0)
        {
            fs::write(self.user_of(database), password.0).await?;
            metrics::counter!("database_users_created_total").increment(1);
            metrics::describe_counter!(
                "database_users_created_total",
                "Users that were added to the store"
            );
            self.events
                .normal(
                    database,
                    "UserCreated",
                    "the user has been added to the store",
                )
                .await;
        }
        Ok(report)
    }

    /// The claims that are smaller than the spec says. Fails if a claim is larger, because a volume cannot shrink.
    fn claims_to_grow(&self, database: &Database) -> Result<Vec<ObjectRef<PersistentVolumeClaim>>> {
        let mut too_small = Vec::new();
        for ordinal in 0..database.spec.replicas {
            let name = format!("data-{}-{ordinal}", database.name_any());
            let claim = ObjectRef::new(&name).within(&database.namespace().unwrap_or_default());
            let size = self
                .claims
                .get(&claim)?
                .and_then(|it| Database::size_of(&it));
            match size.map(|it| it.cmp(&database.spec.storage.into())) {
                Some(Ordering::Less) => too_small.push(claim),
                Some(Ordering::Greater) => {
                    let why = format!("the volume {name} is larger than spec.storage");
                    return Err(
                        Error::blocked("CannotShrink", why, Duration::from_secs(3600)).into(),
                    );
                }
                _ => {}
            }
        }
        Ok(too_small)
    }

    /// Kubernetes never resizes the existing claims of a StatefulSet by itself.
    async fn grow(
        &self,
        claim: &ObjectRef<PersistentVolumeClaim>,
        database: &Database,
    ) -> Result<()> {
        if let Some(claim) = self.claim_writer.observe(claim).await? {
            let patch = json!({"spec": {"resources": {"requests": {"storage": database.size()}}}});
            self.claim_writer.patch(claim, patch).await?.into_result()?;
        }
        Ok(())
    }

    fn user_of(&self, database: &Database) -> PathBuf {
        self.store.join(database.uid().unwrap_or_default())
    }
}

async fn new_password() -> Result<String> {
    Ok(format!(
        "{:032x}",
        fs::File::open("/dev/urandom").await?.read_u128().await?
    ))
}
