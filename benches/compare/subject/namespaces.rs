//! A cache with a watch for each of many namespaces.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube_steady::{Cache, ErrorKind, ReadinessGate};

use super::{
    Inside,
    passes::{LONG, measure},
};
use crate::meter::Reading;

#[derive(Default)]
pub struct Namespaces(Option<Cache<ConfigMap>>);

impl Namespaces {
    pub async fn obey(&mut self, inside: &Inside, seconds: &str) -> Reading {
        let cache = self.0.get_or_insert_with(|| {
            let count = inside.setup["namespaces"].as_u64().unwrap();
            let scope = (0..count).map(|n| format!("tenant-{n}"));
            Cache::builder(inside.client.clone())
                .namespaces(scope)
                .start()
        });
        let failure = cache.ready(LONG).await.err().map(|error| error.kind());
        let expected = (inside.setup["state"] == "forbidden").then_some(ErrorKind::Forbidden);
        assert_eq!(failure, expected);
        let period = Duration::from_secs_f64(seconds.parse().unwrap());
        measure(inside, tokio::time::sleep(period)).await
    }
}
