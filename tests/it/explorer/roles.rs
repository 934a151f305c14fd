//! Copies that are current, missing, edited and orphaned, one that must be recreated, and a Role of a
//! user that has the name of a copy. The rival brings an orphan's source back.

use std::sync::OnceLock;

use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::{Client, ResourceExt};
use kube_steady::{Cache, cache::Object, propagation::Propagator};
use serde_json::json;

use super::*;
use support::{
    cluster::Kind,
    hnc::{binding, role},
    naive,
};

use crate::propagation::Routes;

pub struct Roles(pub By);

pub struct World {
    parent: Cluster<'static>,
    child: Cluster<'static>,
    /// The objects that must stay, as they were.
    keep: Vec<Role>,
    faults: OnceLock<Faults>,
    /// The orphan's UID, if its source came back before the operator had read it or deleted the
    /// copy.
    rescued: OnceLock<Option<String>>,
}

fn propagator<K: Kind + Object>(
    client: &Client,
    parent: &Cluster<'_>,
    child: &Cluster<'_>,
) -> Propagator<K, Routes> {
    let cache = Cache::builder(client.clone())
        .namespaces([&parent.ns, &child.ns])
        .timeouts(timeouts());
    Propagator::new(cache, "test", Routes::from(parent, &[child])).recreate(true)
}

#[async_trait]
impl Scenario for Roles {
    type World = World;

    async fn arrange(&self) -> World {
        let parent = Cluster::shared().await;
        let child = parent.sibling().await;
        let taken = child.create("taken", role("secrets")).await;
        for name in ["current", "edited", "orphan", "orphan-2", "taken"] {
            parent.create::<Role>(name, role("pods")).await;
        }
        drop(
            propagator::<Role>(&parent.client, &parent, &child)
                .sweep()
                .await
                .unwrap(),
        );
        if self.0 == By::Us {
            parent
                .create::<RoleBinding>("moved", binding("old", "ann"))
                .await;
            drop(
                propagator::<RoleBinding>(&parent.client, &parent, &child)
                    .sweep()
                    .await
                    .unwrap(),
            );
            parent.delete::<RoleBinding>("moved").await;
            parent
                .create::<RoleBinding>("moved", binding("new", "ann"))
                .await;
        }
        parent.delete::<Role>("orphan").await;
        parent.delete::<Role>("orphan-2").await;
        parent.create::<Role>("missing", role("pods")).await;
        parent.create::<Role>("missing-2", role("pods")).await;
        let edit = match self.0 {
            By::Us => role("secrets"),
            By::Hand => json!({}),
        };
        let edited = child.patch("edited", edit).await;
        World {
            keep: vec![taken, child.get("current").await.unwrap(), edited],
            parent,
            child,
            faults: OnceLock::new(),
            rescued: OnceLock::new(),
        }
    }

    async fn run(&self, world: &World, faults: Faults) {
        let World { parent, child, .. } = world;
        let faults = world.faults.get_or_init(|| faults);
        let client = faults.client(parent.client.clone());
        if self.0 == By::Hand {
            return drop(
                naive::propagate(&client, &parent.ns, std::slice::from_ref(&child.ns)).await,
            );
        }
        let roles = propagator::<Role>(&client, parent, child);
        let bindings = propagator::<RoleBinding>(&client, parent, child);
        for_ever(|| async { roles.sweep().await.and(bindings.sweep().await) }).await;
    }

    async fn rival(&self, world: &World) {
        let World { parent, child, .. } = world;
        let uid = child.uid::<Role>("orphan").await;
        parent.create::<Role>("orphan", role("pods")).await;
        let sent = world.faults.get().unwrap().requests();
        let too_late = sent.iter().any(|it| {
            it.name() == Some("orphan") && (it.is_write() || it.namespace() == Some(&parent.ns))
        });
        world.rescued.set(uid.filter(|_| !too_late)).unwrap();
    }

    async fn converged(&self, World { parent, child, .. }: &World) -> bool {
        let content = |roles: Vec<Role>| {
            roles
                .into_iter()
                .filter(|it| it.name_any() != "taken")
                .map(|it| (it.name_any(), it.rules))
                .collect::<Vec<_>>()
        };
        let role_ref = |binding: Option<RoleBinding>| binding.map(|it| it.role_ref);
        content(parent.list().await) == content(child.list().await)
            && role_ref(parent.get("moved").await) == role_ref(child.get("moved").await)
    }

    async fn check(&self, world: &World) -> Result<(), String> {
        let keep = &world.keep;
        let now = world.child.list::<Role>().await;
        let rescued = world.rescued.get().cloned().flatten();
        let spared = rescued.is_none_or(|uid| now.iter().any(|it| it.uid().unwrap() == uid));
        require(spared, "a copy whose source was back was deleted")?;
        require(
            keep.iter()
                .all(|kept| now.iter().any(|it| it.uid() == kept.uid())),
            "a Role that had to stay was deleted",
        )?;
        require(
            now.contains(&keep[0]) && now.contains(&keep[1]),
            "a Role that was current was written to",
        )
    }
}
