//! What it costs to hold objects compressed: its reads, objects that cannot shrink, and ten times the pods.

use std::sync::Arc;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use serde_json::{Value, json};
use support::{
    Cluster, each,
    net::{Server, serve},
};

use crate::{
    fixture::{Fixture, Size},
    meter::Table,
    subject::Subject,
};

/// A cache whose `store()` has been taken holds every object decoded.
const MODES: [&str; 2] = ["default", "decoded"];
const CPU: (&str, &str, f64) = ("CPU s", "cpu", 1.0);
const PEAK: (&str, &str, f64) = ("Peak MiB", "peak", 1.0);

async fn in_both_modes(size: Size, setup: &Value, verb: &str) -> Table {
    let mut table = Table::default();
    for mode in (0..size.rounds).flat_map(|_| MODES) {
        let mut subject = Subject::start("holding", setup);
        table.add(mode, subject.ask(&format!("{verb} {mode}")).await);
    }
    table
}

pub async fn reads(fixture: &Fixture) {
    let table = in_both_modes(fixture.size, &fixture.setup(), "reads").await;
    table.print(
        "With an index",
        &[
            ("First sync, CPU s", "sync", 1.0),
            ("A repeated `get`, µs", "get", 1e6),
            ("The same in a reconcile, µs", "tracked get", 1e6),
            ("`by_index` of ten pods, µs", "lookup", 1e6),
            ("A repeated `list`, ms", "list", 1e3),
            ("The first `list`, ms", "first list", 1e3),
        ],
    );
    let table = in_both_modes(fixture.size, &fixture.setup(), "drive").await;
    table.print("A driver that reads each pod once", &[CPU, PEAK]);
    table.print_ratio("peak", "default", "decoded");
}

pub async fn secrets(size: Size) {
    eprintln!("creating {} Secrets", size.pods());
    let cluster = Cluster::shared().await;
    each(0..size.pods(), async |n| {
        let mut bytes = vec![0; 8 << 10];
        fastrand::fill(&mut bytes);
        let fields = json!({"data": {"key": ByteString(bytes)}});
        cluster
            .create::<Secret>(&format!("secret-{n}"), fields)
            .await;
    })
    .await;
    let setup = json!({"kubeconfig": cluster.kubeconfig()});
    let table = in_both_modes(size, &setup, "secrets").await;
    table.print("Secrets of 8 KiB of random bytes", &[CPU, PEAK]);
    table.print_ratio("peak", "default", "decoded");
}

pub async fn replay(fixture: &Fixture) {
    let recorded = Arc::new(record(fixture).await);
    let mut table = Table::default();
    let mut run = async |row: String, server: Server| {
        let setup = json!({"url": format!("http://{}", server.address)});
        for _ in 0..fixture.size.rounds {
            let mut subject = Subject::start("holding", &setup);
            table.add(&row, subject.ask("pods default").await);
        }
    };
    for copies in [1, 3, 10] {
        let row = (copies * fixture.size.pods()).to_string();
        run(row, serve_copies(recorded.clone(), copies).await).await;
    }
    let loners = Arc::new(
        recorded
            .iter()
            .map(|page| without_workloads(page))
            .collect(),
    );
    let row = format!("{}, each a workload of its own", fixture.size.pods());
    run(row, serve_copies(loners, 1).await).await;
    table.print("Pods in a cache", &[CPU, PEAK]);
}

/// The items of each namespace, as the server sends them.
async fn record(fixture: &Fixture) -> Vec<String> {
    each(&fixture.namespaces, async |cluster| {
        let path = format!("/api/v1/namespaces/{}/pods", cluster.ns);
        let request = http::Request::get(path).body(Vec::new()).unwrap();
        let list = cluster.client.request_text(request).await.unwrap();
        let (_, items) = list.split_once(r#""items":"#).unwrap();
        items.trim_end().strip_suffix('}').unwrap().to_owned()
    })
    .await
}

/// Gives each pod a `generateName` of its own, so that none has a dictionary.
fn without_workloads(items: &str) -> String {
    let parts = items.split_inclusive(r#""generateName":""#).enumerate();
    let mut renamed = String::new();
    for (n, part) in parts {
        if n > 0 {
            renamed += &n.to_string();
        }
        renamed += part;
    }
    renamed
}

/// Each copy is in namespaces of its own, so it shares no dictionary with another.
async fn serve_copies(recorded: Arc<Vec<String>>, copies: usize) -> Server {
    serve(move |request| {
        let uri = request.uri().to_string();
        if uri.contains("watch=true") {
            return std::future::ready((200, None));
        }
        let token = uri.split_once("continue=");
        let page: usize = token.map_or(0, |(_, page)| page.parse().unwrap());
        let namespace = format!(r#""namespace":"copy-{}-"#, page / recorded.len());
        let items = recorded[page % recorded.len()].replace(r#""namespace":""#, &namespace);
        let next = (page + 1 < copies * recorded.len()).then(|| (page + 1).to_string());
        let metadata = json!({"resourceVersion": "1", "continue": next});
        let body = format!(r#"{{"kind":"PodList","metadata":{metadata},"items":{items}}}"#);
        std::future::ready((200, Some(body.into())))
    })
    .await
}
