//! An operator that watches six kinds in each of many namespaces.

use std::time::Instant;

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Pod, Secret, Service},
};
use kube_steady::{Operator, testing::Sandbox};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use support::{apps::App, eventually, net::Http};

use super::Inside;
use crate::meter::{Meter, Reading};

/// From the start, under the usual soft limit on open files, until the operator is ready and has checked its permissions.
pub async fn obey(inside: &Inside, namespaces: usize) -> Reading {
    let limit = Rlimit {
        current: Some(1024),
        ..getrlimit(Resource::Nofile)
    };
    setrlimit(Resource::Nofile, limit).unwrap();
    let address = format!("127.0.0.1:{}", Sandbox::free_port().unwrap());
    let meter = Meter::start(&inside.faults);
    let operator = Operator::builder(inside.client.clone(), "wide")
        .namespaces((0..namespaces).map(|n| format!("wide-{n}")))
        .lease("wide-0", support::unique("wide"))
        .probes(&address)
        .build();
    let _apps = operator.cache::<App>().start();
    let children = operator
        .children::<App>()
        .kind::<Deployment>()
        .kind::<Service>();
    let _children = children
        .kind::<ConfigMap>()
        .kind::<Secret>()
        .kind::<Pod>()
        .start();

    let count = |matches: fn(&kube_steady::testing::Request) -> bool| {
        inside
            .faults
            .requests()
            .iter()
            .filter(|it| matches(it))
            .count()
    };
    let reviews = || count(|it| it.resource().ends_with("reviews"));
    let mut reading = Reading::new();
    let observe = async {
        let get = async |path| Http::new().get(&format!("http://{address}/{path}")).await;
        eventually("it is ready", async || {
            reviews() > namespaces && get("readyz").await.is_some_and(|it| it.0 == 200)
        })
        .await;
        reading = meter.stop();
        reading.insert(
            "sockets".into(),
            std::fs::read_dir("/proc/self/fd").unwrap().count() as f64,
        );
        let began = Instant::now();
        assert_eq!(get("metrics").await.unwrap().0, 200);
        reading.insert("scrape".into(), began.elapsed().as_secs_f64());
    };
    operator.run_until(observe).await.unwrap();
    reading.insert("reviews".into(), reviews() as f64);
    reading
}
