//! The reconcilers, and what a user would write instead.

use std::time::{Duration, Instant};

use futures::future::join_all;
use k8s_openapi::api::{
    core::v1::{ConfigMap, Pod, Secret},
    rbac::v1::Role,
};
use kube::{Api, ResourceExt};
use kube_steady::{
    Cache, ReadinessGate, Result, async_trait,
    consul::Consul,
    pods::{PodInventory, Pods, Sighting},
    probes::{Listener, Probes},
    projection::{KeySource, KeyUsage, Workloads},
    propagation::{Propagator, Rule, Verdict},
    testing::Fault,
    tokens::{TokenReaper, TokenStore},
};

use super::Inside;
use support::consul::{Admin, ROOT};

use crate::meter::{Meter, Reading};

pub(super) const LONG: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Passes {
    pods: Option<Pods>,
    listener: Option<Listener>,
}

impl Passes {
    pub async fn obey(&mut self, inside: &Inside, verb: &str, argument: &str) -> Reading {
        let Inside { client, faults, .. } = inside;
        match verb {
            "download" | "sweep" | "serial" | "storm" => self.tokens(inside, verb, argument).await,
            "inventory" => measure(inside, self.pods(inside)).await,
            "usage" => {
                let usage = Workloads::builder(client.clone())
                    .namespaces([argument])
                    .start();
                let source = KeySource::new::<ConfigMap>(argument, "app-0").unwrap();
                usage.ready(LONG).await.unwrap();
                repeat(inside, move || {
                    let (usage, source) = (usage.clone(), source.clone());
                    async move { assert!(!usage.live(&source).await.unwrap().is_empty()) }
                })
                .await
            }
            "list" => {
                let api = Api::<Pod>::namespaced(client.clone(), argument);
                repeat(inside, move || {
                    let api = api.clone();
                    async move { drop(api.list(&Default::default()).await.unwrap()) }
                })
                .await
            }
            "propagate" => {
                let (meter, rule) = (Meter::start(faults), ToChildren(argument.parse().unwrap()));
                let propagator =
                    Propagator::new(Cache::<Role>::builder(client.clone()), "bench", rule)
                        .concurrency(16);
                let mut report = propagator.sweep().await;
                while let Some(error) = report.as_ref().err() {
                    eprintln!("once more, after: {error}");
                    report = propagator.sweep().await;
                }
                meter.stop()
            }
            "refused" => {
                measure(inside, async {
                    Api::<Secret>::all(client.clone())
                        .list(&Default::default())
                        .await
                        .unwrap_err()
                })
                .await
            }
            "rbac" => {
                measure(inside, async {
                    Cache::<Secret>::builder(client.clone())
                        .start()
                        .ready(LONG)
                        .await
                        .unwrap_err()
                })
                .await
            }
            "listen" => {
                let listener = self
                    .listener
                    .insert(Probes::new().listen("127.0.0.1:0").unwrap());
                [("port".into(), listener.local_addr().port().into())].into()
            }
            "cache" => {
                measure(inside, async {
                    Cache::<Pod>::builder(client.clone())
                        .start()
                        .ready(LONG)
                        .await
                        .unwrap()
                })
                .await
            }
            _ => {
                let (workers, time) = (
                    tokio::runtime::Handle::current().metrics().num_workers(),
                    Duration::from_secs_f64(argument.parse().unwrap()),
                );
                let spin = move |started: Instant| async move { while started.elapsed() < time {} };
                measure(
                    inside,
                    join_all((0..workers).map(|_| tokio::spawn(spin(Instant::now())))),
                )
                .await
            }
        }
    }

    async fn pods(&mut self, inside: &Inside) -> Pods {
        let pods = self
            .pods
            .get_or_insert_with(|| Pods::builder(inside.client.clone()).start());
        pods.ready(LONG).await.unwrap();
        pods.clone()
    }

    /// The argument is a delay for every request, in milliseconds: a network's round trip.
    async fn tokens(&mut self, inside: &Inside, verb: &str, argument: &str) -> Reading {
        let text = |name: &str| inside.setup[name].as_str().unwrap();
        let (pods, consul) = (
            self.pods(inside).await,
            Consul::builder(text("consul")).token(ROOT).build().unwrap(),
        );
        let store = inside.faults.store(consul.tokens([text("method")]));
        let reaper = TokenReaper::new(&store, &pods).grace(Duration::ZERO);
        let _network = argument.parse().ok().map(|delay| {
            inside
                .faults
                .inject(Fault::Delay(Duration::from_millis(delay)), |_| true)
        });
        let meter = Meter::start(&inside.faults);
        match verb {
            "download" => drop(
                Admin {
                    address: text("consul").into(),
                }
                .send(
                    "GET",
                    &format!("/v1/acl/tokens?authmethod={}", text("method")),
                    ROOT,
                    None,
                )
                .await
                .unwrap(),
            ),
            "sweep" => assert!(reaper.sweep().await.unwrap().requeue_after().is_none()),
            "serial" => {
                for token in store.list().await.unwrap() {
                    let pod = token.pod().unwrap();
                    let api: Api<Pod> = Api::namespaced(inside.client.clone(), pod.namespace());
                    #[expect(clippy::disallowed_methods, reason = "it is what users write")]
                    if pods.cached(pod) != Sighting::Present
                        && api.get_opt(pod.name()).await.unwrap().is_none()
                    {
                        store.revoke(&token).await.unwrap();
                    }
                }
            }
            _ => {
                let event = async |n: u64| {
                    tokio::time::sleep(Duration::from_millis(n)).await;
                    drop(
                        reaper
                            .reconcile("team-0", &format!("pod-{n}"))
                            .await
                            .unwrap(),
                    );
                };
                join_all((0..1000).map(event)).await;
            }
        }
        meter.stop()
    }
}

pub(super) async fn measure<T>(inside: &Inside, work: impl Future<Output = T>) -> Reading {
    let meter = Meter::start(&inside.faults);
    let _kept = work.await;
    meter.stop()
}

/// The mean of ten calls over warm connections, each in a task as a `Controller` would make it.
async fn repeat<F: Future<Output = ()> + Send + 'static>(
    inside: &Inside,
    call: impl Fn() -> F,
) -> Reading {
    call().await;
    let calls = async {
        for _ in 0..10 {
            tokio::spawn(call()).await.unwrap();
        }
    };
    let mut reading = measure(inside, calls).await;
    ["cpu", "wall", "requests"]
        .iter()
        .for_each(|figure| *reading.get_mut(*figure).unwrap() /= 10.0);
    reading
}

/// The Roles in `org` belong in this many children.
struct ToChildren(usize);

#[async_trait]
impl Rule<Role> for ToChildren {
    fn targets(&self, source: &Role) -> Result<Vec<String>> {
        let count = if source.namespace().as_deref() == Some("org") {
            self.0
        } else {
            0
        };
        Ok((0..count).map(|n| format!("child-{n}")).collect())
    }

    async fn belongs(&self, _: &Role, _: &str) -> Result<Verdict> {
        Ok(Verdict::Belongs)
    }
}
