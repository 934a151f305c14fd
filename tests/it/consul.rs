mod answers;
mod barrier;
mod datacenters;
mod logins;
mod retries;
mod setups;

use kube_steady::{
    ErrorKind,
    consul::{Consul, ConsulBuilder, ConsulTokens},
    tokens::TokenStore,
};
use serde_json::json;
use support::{
    Cluster,
    consul::{Agent, Mesh, ROOT, jwt},
    net::{Http, Server, stand_in},
    reaping::{UNKNOWN, client_of, description, reaper_of},
};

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
