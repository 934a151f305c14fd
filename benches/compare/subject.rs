//! A process that is measured: how the benchmark drives one, and what runs inside.

mod caches;
mod children;
mod driver;
mod floor;
mod holding;
mod namespaces;
mod operator;
mod passes;
mod vault;
mod wide;

use std::{process::Stdio, sync::atomic::Ordering::Relaxed};

use bytes::Bytes;
use http_body::{Body, Frame};
use http_body_util::BodyExt;

use kube::{Client, client::ClientBuilder, config::Kubeconfig};
use kube_steady::testing::Faults;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use crate::meter::{RECEIVED, Reading};

/// It takes an order on each line of stdin, and answers with a reading.
pub struct Subject {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Subject {
    pub fn start(role: &str, setup: &Value) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--subject", role, &setup.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        Self {
            answers: BufReader::new(child.stdout.take().unwrap()).lines(),
            child,
        }
    }

    pub async fn ask(&mut self, order: &str) -> Reading {
        self.child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(format!("{order}\n").as_bytes())
            .await
            .unwrap();
        serde_json::from_str(
            &self
                .answers
                .next_line()
                .await
                .unwrap()
                .expect("the subject has died"),
        )
        .unwrap()
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        let pid = rustix::process::Pid::from_raw(self.child.id().unwrap().cast_signed()).unwrap();
        rustix::process::kill_process(pid, signal).unwrap();
    }
}

/// What a subject works with. Every one's requests pass the same layer, which counts them.
struct Inside {
    setup: Value,
    client: Client,
    faults: Faults,
}

fn count_bytes<B: Body<Data = Bytes>>(
    response: http::Response<B>,
) -> http::Response<impl Body<Data = Bytes, Error = B::Error>> {
    let count = |frame: Frame<Bytes>| {
        RECEIVED.fetch_add(frame.data_ref().map_or(0, Bytes::len), Relaxed);
        frame
    };
    response.map(|body| body.map_frame(count))
}

pub async fn serve(role: &str, setup: Value) {
    let config = match setup["url"].as_str() {
        Some(url) => kube::Config::new(url.parse().unwrap()),
        None => Kubeconfig::read_from(setup["kubeconfig"].as_str().unwrap())
            .unwrap()
            .try_into()
            .unwrap(),
    };
    let faults = Faults::new();
    let inside = Inside {
        client: ClientBuilder::try_from(config)
            .unwrap()
            .with_layer(&faults)
            .with_layer(&tower::util::MapResponseLayer::new(count_bytes))
            .build(),
        setup,
        faults,
    };
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    let (mut cache, mut passes) = (None, passes::Passes::default());
    let mut namespaces = namespaces::Namespaces::default();
    let mut sweeper = vault::Sweeper::default();
    let mut measurement = None;
    while let Some(order) = orders.next_line().await.unwrap() {
        let (verb, argument) = order.split_once(' ').unwrap_or((&order, ""));
        let reading = match role {
            "holding" => holding::obey(&inside, verb, argument).await,
            "children" => children::obey(&inside, verb, argument.parse().unwrap()).await,
            "wide" => wide::obey(&inside, argument.parse().unwrap()).await,
            "driver" => driver::obey(&inside, verb, argument).await,
            "namespaces" => namespaces.obey(&inside, argument).await,
            "operator" => operator::obey(&mut measurement, &inside, verb, argument).await,
            "passes" => passes.obey(&inside, verb, argument).await,
            "vault" => sweeper.obey(&inside, verb, argument).await,
            _ => {
                cache
                    .get_or_insert_with(|| caches::Watcher::start(role, &inside))
                    .obey(&inside, verb, argument)
                    .await
            }
        };
        println!("{}", serde_json::json!(reading));
    }
}
