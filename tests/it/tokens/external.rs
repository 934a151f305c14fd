//! The recipe for an external object, from the example `consul_kv`, on a real Consul.

#[path = "../../../examples/consul_kv/kv.rs"]
mod kv;
#[path = "../../../examples/consul_kv/recipe.rs"]
mod recipe;

use std::{collections::BTreeMap, sync::Arc};

use kube::{CustomResourceExt, ResourceExt};
use kube_steady::{
    Operator, async_trait,
    pods::Owners,
    testing::{Disruption, Explorer, Faults, Scenario},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use support::{
    consul::{Agent, ROOT},
    eventually,
    net::{Http, Server, stand_in},
    programs::Example,
};

use self::{kv::Kv, recipe::Account};
use super::*;

async fn install_the_crd() {
    let crd = serde_json::to_string(&Account::crd()).unwrap();
    Cluster::shared().await.plane.apply(&crd).await.unwrap();
}

/// An Account that is new, one that is being deleted, one that went with no cleanup, one that was
/// restored from a backup, and a key of another cluster.
struct Accounts(&'static Agent);

struct World {
    cluster: Cluster<'static>,
    kv: Kv,
    /// The operator's way to Consul. It counts how often each key is created.
    proxy: Server,
    creates: Arc<Mutex<BTreeMap<String, usize>>>,
}

impl World {
    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.cluster.ns)
    }

    async fn create(&self, name: &str, finalizers: &[&str]) -> Account {
        let fields = json!({"metadata": {"finalizers": finalizers}, "spec": {"plan": "gold"}});
        self.cluster.create(name, fields).await
    }

    /// Deletes an Account with no cleanup.
    async fn strip(&self, name: &str) {
        self.cluster.delete::<Account>(name).await;
        let patch = kube::api::Patch::Merge(json!({"metadata": {"finalizers": null}}));
        // The Account may have gone already.
        let _ = self
            .cluster
            .api::<Account>()
            .patch(name, &Default::default(), &patch)
            .await;
    }
}

#[async_trait]
impl Scenario for Accounts {
    type World = World;

    async fn arrange(&self) -> World {
        let cluster = Cluster::shared().await;
        let creates = Arc::new(Mutex::new(BTreeMap::new()));
        let world = World {
            kv: Kv::new(&format!("http://{}", self.0.address), ROOT, &cluster.ns).unwrap(),
            proxy: counting_creates(self.0, creates.clone()).await,
            cluster,
            creates,
        };
        let cluster = &world.cluster;
        let owners = Owners::builder(cluster.client.clone())
            .namespaces([&cluster.ns])
            .start();
        for name in ["deleting", "stripped", "restored", "foreign"] {
            let account = world.create(name, &["steady.example.com/consul-key"]).await;
            let mut owner = owners.record(&account).await.unwrap();
            if name == "foreign" {
                owner = owner.with_cluster_uid("another");
            }
            let value = json!({"owner": owner, "plan": "gold"});
            world.kv.put(&world.key(name), &value, 0).await.unwrap();
            match name {
                "deleting" => cluster.delete::<Account>(name).await,
                _ => world.strip(name).await,
            }
        }
        world.create("restored", &[]).await;
        world.create("new", &[]).await;
        world
    }

    async fn run(&self, World { cluster, proxy, .. }: &World, faults: Faults) {
        let mut kv = Kv::new(&format!("http://{}", proxy.address), ROOT, &cluster.ns).unwrap();
        kv.http = faults.client(kv.http);
        let operator = Operator::builder(faults.client(cluster.client.clone()), "accounts");
        let operator = operator.namespaces([&cluster.ns]).without_lease().build();
        recipe::install(&operator, kv, Duration::ZERO);
        operator.run_until(std::future::pending()).await.unwrap();
    }

    async fn rival(&self, world: &World) {
        world.create("stripped", &[]).await;
        world.strip("new").await;
    }

    /// Each Account has a key with its own UID, and there is no other key but the other cluster's.
    async fn converged(&self, world: &World) -> bool {
        let accounts = world.cluster.list::<Account>().await;
        let expected = accounts
            .iter()
            .map(|it| (world.key(&it.name_any()), json!(it.uid())));
        let mut keys = world.kv.list().await.unwrap();
        keys.retain(|it| it.key != world.key("foreign"));
        let found = keys
            .iter()
            .map(|it| (it.key.clone(), it.json()["owner"]["uid"].take()));
        accounts
            .iter()
            .all(|it| it.metadata.deletion_timestamp.is_none())
            && found.eq(expected)
    }

    async fn check(&self, world: &World) -> Result<(), String> {
        if world.kv.get(&world.key("foreign")).await.unwrap().is_none() {
            return Err("another cluster's key was deleted".into());
        }
        for (name, count) in world.creates.lock().iter() {
            // The rival's Account gets a new key if the old one has been deleted by then.
            let allowed = usize::from(matches!(&**name, "new" | "stripped"));
            if *count > allowed {
                return Err(format!("the key of {name} was created {count} times"));
            }
        }
        Ok(())
    }
}

async fn counting_creates(agent: &Agent, creates: Arc<Mutex<BTreeMap<String, usize>>>) -> Server {
    let url = format!("http://{}/v1/txn", agent.address);
    stand_in(move |mut request| {
        *request.uri_mut() = url.parse().unwrap();
        let operation = serde_json::from_str::<Value>(request.body()).unwrap()[0]["KV"].take();
        let creates = creates.clone();
        // A task of its own counts the create even if the operator crashes meanwhile.
        let forwarded = tokio::spawn(async move {
            let answer = Http::new().send(request).await.unwrap();
            if answer.status() == 200 && operation["Verb"] == "cas" && operation["Index"] == 0 {
                let name = operation["Key"]
                    .as_str()
                    .unwrap()
                    .rsplit('/')
                    .next()
                    .unwrap();
                *creates.lock().entry(name.to_owned()).or_default() += 1;
            }
            (answer.status().as_u16(), answer.into_body())
        });
        async { forwarded.await.unwrap() }
    })
    .await
}

async fn explorer() -> Explorer<Accounts> {
    install_the_crd().await;
    Explorer::new(Accounts(Agent::shared().await)).patience(LONG)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_recipe_leaks_nothing_and_makes_nothing_twice_in_a_sample_of_crashes() {
    use Disruption::{Crash, CrashAfter, LostReply};
    let explorer = explorer().await.disruptions([Crash, CrashAfter, LostReply]);
    assert_eq!(explorer.sample(8, 1).run().await.unwrap().schedules(), 8);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it takes half a minute"]
async fn the_recipe_passes_every_schedule() {
    use Disruption::*;
    // A hang is left out, because only the driver's five minutes would end one of the small client.
    let all = [
        Crash,
        CrashAfter,
        LostReply,
        ServerError,
        Forbidden,
        StaleCache,
        Rival,
    ];
    eprintln!("{}", explorer().await.disruptions(all).run().await.unwrap());
}

#[tokio::test]
async fn the_example_cleans_up_after_a_stripped_finalizer_and_leaves_another_clusters_key() {
    // The example watches every namespace, so it must not share the explorer's Accounts.
    let cluster = Cluster::with_nodes().await;
    let example = Example::new("consul_kv");
    let crd = example.clone().args(&["--print-crd"]).output().await;
    cluster
        .plane
        .apply(&crd.expect_code(0).stdout)
        .await
        .unwrap();
    let url = format!("http://{}", Agent::shared().await.address);
    let running = example
        .kubeconfig(cluster.kubeconfig())
        .var("CONSUL_HTTP_TOKEN", ROOT)
        .args(&["--consul", &url, "--prefix", &cluster.ns, "--grace", "0.1"])
        .spawn();
    let kv = Kv::new(&url, ROOT, &cluster.ns).unwrap();
    let keys = async || kv.list().await.unwrap().len();

    cluster
        .create::<Account>("a", json!({"spec": {"plan": "gold"}}))
        .await;
    eventually("the key is made", async || keys().await == 1).await;
    running.signal("STOP");
    cluster
        .patch::<Account>("a", json!({"metadata": {"finalizers": null}}))
        .await;
    cluster.delete::<Account>("a").await;
    running.signal("CONT");
    eventually("the key goes", async || keys().await == 0).await;

    let owner = json!({"kind": "Account.steady.example.com", "name": "b", "cluster": "another"});
    let (key, theirs) = (format!("{}/b", cluster.ns), json!({"owner": owner}));
    kv.put(&key, &theirs, 0).await.unwrap();
    cluster
        .create::<Account>("b", json!({"spec": {"plan": "gold"}}))
        .await;
    running.logs("is not this cluster's").await;
    assert_eq!(kv.get(&key).await.unwrap().unwrap().json(), theirs);
    running.terminate().await;
}

#[test]
fn the_manual_shows_the_recipe_that_is_tested() {
    let recipe = include_str!("../../../examples/consul_kv/recipe.rs");
    let (_, code) = recipe
        .split_once("use super::kv::{Entry, Kv};\n\n")
        .unwrap();
    assert!(include_str!("../../../docs/owners.md").contains(code));
}
