//! A small operator that knows kube-steady only from outside: a cache, all three reconcilers, and a
//! token store of its own, run once on a real control plane.

use std::time::Duration;

use anyhow::ensure;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod, Secret};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Preconditions},
    runtime::reflector::ObjectRef,
};
use kube_steady::{
    Access, Cache, Error, ReadinessGate, Reason, Report, Result, async_trait, offline_client,
    pods::{PodRef, Pods},
    preflight,
    projection::{Projector, Workloads},
    propagation::{Propagator, Rule, Verdict},
    testing::{ControlPlane, check_token_store},
    tokens::{Token, TokenReaper, TokenStore},
};
use serde_json::json;

const OWNER: &str = "stranger";

/// API keys, kept as Secrets in one namespace, each annotated with its pod.
struct ApiKeys(Api<Secret>);

#[async_trait]
impl TokenStore for ApiKeys {
    async fn list(&self) -> Result<Vec<Token>> {
        let keys = self
            .0
            .list_metadata(&Default::default())
            .await
            .map_err(|it| Error::from_kube("list API keys", it))?;
        let tokens = keys.iter().map(|key| {
            let note = |name: &str| key.annotations().get(name).cloned().unwrap_or_default();
            let pod = PodRef::new(note("namespace"), note("name"))
                .ok()
                .map(|pod| pod.with_uid(note("uid")));
            Token::new(key.name_any(), pod).with_version(key.resource_version().unwrap_or_default())
        });
        Ok(tokens.collect())
    }

    async fn revoke(&self, token: &Token) -> Result<()> {
        let unchanged = Preconditions {
            resource_version: token.version().map(String::from),
            uid: None,
        };
        match self
            .0
            .delete(
                token.id(),
                &DeleteParams::default().preconditions(unchanged),
            )
            .await
        {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            result => result
                .map(drop)
                .map_err(|it| Error::from_kube("revoke an API key", it)),
        }
    }
}

impl ApiKeys {
    async fn issue(&self, pod: PodRef) -> String {
        let annotations = json!({"namespace": pod.namespace(), "name": pod.name(), "uid": pod.uid().unwrap_or_default()});
        let key = serde_json::from_value(
            json!({"metadata": {"generateName": "key-", "annotations": annotations}}),
        )
        .unwrap();
        self.0
            .create(&Default::default(), &key)
            .await
            .unwrap()
            .name_any()
    }
}

/// The ConfigMaps of `ops` belong in every namespace labelled `tenant`.
struct ToTenants(Cache<Namespace>);

#[async_trait]
impl Rule<ConfigMap> for ToTenants {
    fn targets(&self, source: &ConfigMap) -> Result<Vec<String>> {
        let tenants = self.0.list()?.into_iter().filter(|it| wants(it, source));
        Ok(tenants.map(|it| it.name_any()).collect())
    }

    async fn belongs(&self, source: &ConfigMap, namespace: &str) -> Result<Verdict> {
        Ok(self
            .0
            .get_live(&ObjectRef::new(namespace))
            .await?
            .is_some_and(|it| wants(&it, source))
            .into())
    }

    fn required_access(&self) -> Vec<Access> {
        vec![Access::to::<Namespace>(["get", "list", "watch"])]
    }
}

fn wants(namespace: &Namespace, source: &ConfigMap) -> bool {
    namespace.labels().contains_key("tenant") && source.namespace().as_deref() == Some("ops")
}

struct Operator {
    reaper: TokenReaper<ApiKeys, Pods>,
    projector: Projector<ConfigMap, Workloads>,
    propagator: Propagator<ConfigMap, ToTenants>,
}

impl Operator {
    fn start(client: Client) -> Self {
        let (keys, namespaces) = (
            ApiKeys(Api::namespaced(client.clone(), "ops")),
            Cache::builder(client.clone()).start(),
        );
        let usage = Workloads::builder(client.clone())
            .namespaces(["ops"])
            .start();
        Self {
            reaper: TokenReaper::new(keys, Pods::builder(client.clone()).start())
                .grace(Duration::ZERO),
            projector: Projector::new(client.clone(), OWNER, usage),
            propagator: Propagator::new(
                Cache::builder(client),
                OWNER,
                ToTenants(namespaces.clone()),
            )
            .gate(namespaces),
        }
    }

    fn required_access(&self) -> Vec<Access> {
        let keys = vec![Access::to::<Secret>(["list", "delete"]).within("ops")];
        [
            self.reaper.required_access(),
            self.projector.required_access(),
            self.propagator.required_access(),
            keys,
        ]
        .concat()
    }

    async fn reconcile(&self, settings: ConfigMap) -> Result<Report> {
        Report::combine([
            self.reaper.sweep().await,
            self.projector.reconcile(settings).await,
            self.propagator.reconcile("ops", "settings").await,
        ])
    }
}

const WORLD: &str = "
{apiVersion: v1, kind: Namespace, metadata: {name: ops}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {tenant: shop}}}
---
{apiVersion: v1, kind: Pod, metadata: {name: web, namespace: shop}, spec: {containers: [{name: web, image: web}]}}
";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let plane = ControlPlane::start().await?;
    plane.apply(WORLD).await?;
    let (admin, access) = (
        plane.client()?,
        Operator::start(offline_client()).required_access(),
    );
    let keys = ApiKeys(Api::namespaced(admin.clone(), "ops"));
    check_token_store(&keys, async |pod| keys.issue(pod).await).await?;
    let web = Api::<Pod>::namespaced(admin.clone(), "shop")
        .get("web")
        .await?;
    let live = keys
        .issue(PodRef::new("shop", "web")?.with_uid(web.uid().unwrap_or_default()))
        .await;
    keys.issue(PodRef::new("shop", "gone")?).await;

    let client = plane.account(access.clone()).await?.client()?;
    preflight(&client, access).await?;
    let operator = Operator::start(client);
    operator
        .propagator
        .cache()
        .ready(Duration::from_secs(60))
        .await?;
    let settings = serde_json::from_value(
        json!({"metadata": {"name": "settings", "namespace": "ops"}, "data": {"mode": "steady"}}),
    )?;
    let report = operator.reconcile(settings).await?;
    println!("{report}");

    ensure!(
        report.count(Reason::Removed) == 1 && keys.list().await?.iter().map(Token::id).eq([&*live])
    );
    let copy = Api::<ConfigMap>::namespaced(admin, "shop")
        .get("settings")
        .await?;
    ensure!(copy.data.is_some_and(|data| data["mode"] == "steady"));
    Ok(())
}
