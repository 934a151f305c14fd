//! What the examples look after, and work that needs each of their verbs.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    apps::v1::Deployment,
    coordination::v1::Lease,
    core::v1::{ConfigMap, Pod, Service},
    rbac::v1::{Role, RoleBinding},
};
use kube::ResourceExt;
use kube_steady::testing::ControlPlane;
use serde_json::json;
use support::{
    Cluster,
    apps::{self, App},
    cluster::Kind,
    consul::{Agent, Mesh},
    eventually,
    fdb::{CONFIG, Fdb, spec},
    hnc,
};

pub struct World<'a> {
    pub ops: Cluster<'a>,
    pub mesh: Mesh,
    shop: Cluster<'a>,
    org: Cluster<'a>,
    fdb: Fdb<'a>,
    /// The namespace of the Apps, if the release has `app_operator`.
    apps: Option<Cluster<'a>>,
    /// The accessor of the token of each pod that runs.
    tokens: BTreeMap<String, String>,
    /// How many child namespaces there are.
    teams: usize,
}

impl<'a> World<'a> {
    pub async fn new(plane: &'a ControlPlane, agent: &Agent, has_apps: bool) -> Self {
        apps::install(plane).await;
        let apps = Some(Cluster::named(plane, "apps").await).filter(|_| has_apps);
        let shop = Cluster::named(plane, "shop").await;
        let mesh = Mesh::new(agent, &shop, 1).await;
        let token = mesh.start_pod(&shop, "steady").await;
        let org = Cluster::named(plane, "org").await;
        org.create::<Role>("steady", hnc::role("pods")).await;
        org.create::<RoleBinding>("steady", hnc::binding("steady", "ann"))
            .await;
        Self {
            ops: Cluster::named(plane, "ops").await,
            mesh,
            apps,
            shop,
            org,
            fdb: Fdb::new(Cluster::named(plane, "db").await, spec(true, true)).await,
            tokens: BTreeMap::from([("steady".into(), token)]),
            teams: 0,
        }
    }

    /// Has each example make something called `new`, and remove what is called `old`.
    pub async fn change(&mut self, old: Option<&str>, new: &str) {
        self.change_pods(old, new).await;
        self.change_process_class(old, new).await;
        self.change_roles(old, new).await;
        self.change_apps(old, new).await;
    }

    /// The App `old` keeps its Deployment and loses its Service.
    async fn change_apps(&self, old: Option<&str>, new: &str) {
        let Some(apps) = &self.apps else { return };
        let app_of = |name: &str| format!("app-{}", name.len());
        apps.create::<App>(
            &app_of(new),
            json!({"spec": {"image": "shop", "port": 80, "workers": 1}}),
        )
        .await;
        if let Some(old) = old {
            apps.patch::<App>(&app_of(old), json!({"spec": {"port": null}}))
                .await;
        }
        eventually("the new App alone has a Service", async || {
            let services =
                Vec::from_iter(apps.list::<Service>().await.iter().map(Service::name_any));
            services == [app_of(new)]
                && apps
                    .list::<App>()
                    .await
                    .iter()
                    .all(|it| it.status.is_some())
        })
        .await;
    }

    async fn change_pods(&mut self, old: Option<&str>, new: &str) {
        let token = self.mesh.start_pod(&self.shop, new).await;
        self.tokens.insert(new.into(), token);
        if let Some((pod, token)) = old.and_then(|it| self.tokens.remove_entry(it)) {
            self.shop.delete::<Pod>(&pod).await;
            let orphan = [token];
            eventually("the orphan is revoked", async || {
                self.mesh.surviving(&orphan).await == 0
            })
            .await;
        }
        let live = Vec::from_iter(self.tokens.values().cloned());
        assert_eq!(
            self.mesh.surviving(&live).await,
            live.len(),
            "a live pod's token was revoked"
        );
    }

    async fn change_process_class(&self, old: Option<&str>, new: &str) {
        let mut spec = spec(true, true);
        spec["processCounts"] = json!({"storage": 2, new: 1});
        self.fdb.set_spec(spec).await;
        self.fdb.settle().await;
        let has_key = async |class: &str| {
            let keys = self.fdb.0.data(CONFIG).await;
            keys.contains_key(&format!("fdbmonitor-conf-{class}"))
        };
        assert!(has_key(new).await, "the class {new} has no key");
        if let Some(old) = old {
            eventually("the old class's key goes", async || !has_key(old).await).await;
        }
    }

    async fn change_roles(&mut self, old: Option<&str>, new: &str) {
        self.teams += 1;
        hnc::child(&self.org, &format!("team-{}", self.teams)).await;
        self.org.create::<Role>(new, hnc::role("secrets")).await;
        if let Some(old) = old {
            self.org.delete::<Role>(old).await;
        }
        eventually("each team has the Roles and the binding", async || {
            let copies = hnc::copies(self.org.plane).await;
            let is_wanted = |copy: &String| copy.ends_with("/steady") || copy.ends_with(new);
            copies.len() == 3 * self.teams && copies.keys().all(is_wanted)
        })
        .await;
    }

    /// The UID of everything that the examples have made in Kubernetes.
    pub async fn uids(&self) -> BTreeMap<String, String> {
        let copies = hnc::copies(self.org.plane).await.into_iter();
        let mut all = BTreeMap::from_iter(copies.map(|(name, (uid, _))| (name, uid)));
        all.extend(uids::<Lease>(&self.ops).await);
        all.extend(uids::<ConfigMap>(&self.fdb.0).await);
        all.extend(uids::<Pod>(&self.fdb.0).await);
        if let Some(apps) = &self.apps {
            all.extend(uids::<Deployment>(apps).await);
            all.extend(uids::<ConfigMap>(apps).await);
            all.extend(uids::<Pod>(apps).await);
        }
        all
    }
}

async fn uids<K: Kind>(namespace: &Cluster<'_>) -> Vec<(String, String)> {
    let entry = |object: &K| {
        let name = format!("{} {}/{}", K::kind(&()), namespace.ns, object.name_any());
        (name, object.uid().unwrap())
    };
    namespace.list::<K>().await.iter().map(entry).collect()
}
