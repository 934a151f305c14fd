mod answers;
mod barrier;
mod datacenters;
mod enterprise;
mod lists;
mod logins;
mod retries;
mod setups;

use kube_steady::{
    ErrorKind,
    consul::{Consul, ConsulBuilder, ConsulTokens},
    testing::MemoryPods,
    tokens::{TokenReaper, TokenStore},
};
use serde_json::json;
use support::{
    Cluster,
    consul::{Agent, Mesh, ROOT, jwt},
    net::{Http, Server, stand_in},
};

const UNKNOWN: &str = "11111111-2222-4333-8444-555555555555";

/// The accessor ID of the `n`th token of a stand-in.
fn accessor(n: usize) -> String {
    format!("00000000-0000-4000-8000-{n:012}")
}

/// The description that a login gives the token of this pod.
fn description(pod: &str) -> String {
    format!("token created via login: {}", json!({"pod": pod}))
}

/// A reaper with no grace period, in a cluster that has no pods.
fn reaper_of(store: ConsulTokens) -> TokenReaper<ConsulTokens, MemoryPods> {
    TokenReaper::new(store, MemoryPods::default())
        .grace(std::time::Duration::ZERO)
        .trust_cluster(true)
}

/// A stand-in that passes requests on to a real agent, unless `intercept` answers them.
async fn in_front_of(
    agent: &Agent,
    intercept: impl Fn(&str) -> Option<(u16, &'static str)> + Send + Sync + 'static,
) -> Server {
    let address = agent.address.clone();
    stand_in(move |mut request| {
        let target = request.uri().to_string();
        let own = intercept(&format!("{} {target}", request.method()));
        *request.uri_mut() = format!(
            "http://{address}{}",
            target.trim_start_matches("/mesh/consul")
        )
        .parse()
        .unwrap();
        async move {
            match own {
                Some((code, text)) => (code, text.into()),
                None => Http::new()
                    .send(request)
                    .await
                    .map(|it| (it.status().as_u16(), it.into_body()))
                    .unwrap(),
            }
        }
    })
    .await
}

fn client_of(server: &Server) -> Consul {
    Consul::builder(server.address.to_string())
        .token(ROOT)
        .build()
        .unwrap()
}
