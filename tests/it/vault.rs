mod answers;
mod explorer;
mod proof;
mod reaping;
mod setups;

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube_steady::{
    ErrorKind, Reason,
    tokens::{Token, TokenStore},
    vault::{Vault, VaultBuilder},
};
use parking_lot::Mutex;
use serde_json::json;
use support::{
    Cluster,
    consul::pod_with_jwt,
    net::{Http, Server, stand_in},
    vault::{Admin, Mount, ROOT, VaultServer},
};

use crate::tokens::{eager, inventory, two_clusters};

/// The token of a pod that has gone.
async fn leak(mount: &Mount, cluster: &Cluster<'_>, name: &str) -> String {
    let token = mount.start_pod(cluster, name).await;
    cluster.delete::<Pod>(name).await;
    token
}

/// A stand-in that records requests, and passes them on to a real Vault unless `intercept` answers.
struct InFront {
    server: Server,
    requests: Arc<Mutex<Vec<String>>>,
}

impl InFront {
    async fn of(
        vault: &Admin,
        intercept: impl Fn(&str) -> Option<(u16, &'static str)> + Send + Sync + 'static,
    ) -> Self {
        let url = vault.url();
        let requests = Arc::new(Mutex::new(Vec::new()));
        let noted = requests.clone();
        let server = stand_in(move |mut request| {
            let line = format!("{} {}", request.uri(), request.body());
            let own = intercept(&line);
            noted.lock().push(line);
            *request.uri_mut() = format!("{url}{}", request.uri()).parse().unwrap();
            async move {
                if let Some((code, text)) = own {
                    return (code, text.into());
                }
                let answer = Http::new().send(request).await.unwrap();
                (answer.status().as_u16(), answer.into_body())
            }
        });
        let server = server.await;
        Self { server, requests }
    }

    fn client(&self) -> Vault {
        client_of(&self.server)
    }

    /// The requests since the last call.
    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock())
    }
}

fn client_of(server: &Server) -> Vault {
    let builder = Vault::builder(format!("http://{}", server.address));
    builder.token(ROOT).build().unwrap()
}
