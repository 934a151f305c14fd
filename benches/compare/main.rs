//! This crate beside stock kube-runtime, on real servers, each in a process of its own. Linux only.
//!
//! `cargo bench --bench compare -- [PART...] [--write docs/performance.md]`, where a part is one of
//! [`PARTS`]. `--write` replaces the tables of those parts in that page, and its chart. `ROUNDS=1` gives a quick look. Under
//! `cargo test` it runs at a tiny size.

mod caches;
mod chart;
mod children;
mod driver;
mod fixture;
mod go;
mod holding;
mod meter;
mod namespaces;
mod operator;
mod page;
mod passes;
mod scale;
mod subject;
mod vault;
mod workload;

use fixture::{Fixture, Size};
use tokio::sync::OnceCell;

const PARTS: [&str; 20] = [
    "caches",
    "reads",
    "replay",
    "secrets",
    "namespaces",
    "driver",
    "edits",
    "wide",
    "operator",
    "crowd",
    "latency",
    "growth",
    "neighbours",
    "tokens",
    "vault",
    "keys",
    "restart",
    "rbac",
    "probes",
    "scale",
];

#[tokio::main]
async fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    if let [flag, role, setup] = &args[..]
        && flag == "--subject"
    {
        return subject::serve(role, serde_json::from_str(setup).unwrap()).await;
    }
    let page = args.iter().skip_while(|arg| *arg != "--write").nth(1);
    let named: Vec<&String> = args
        .iter()
        .filter(|arg| !arg.starts_with('-') && Some(*arg) != page)
        .collect();
    let parts: Vec<&str> = PARTS
        .into_iter()
        .filter(|part| named.is_empty() || named.iter().any(|it| it == part))
        .collect();
    if parts.is_empty() {
        return;
    }
    if let Some(path) = page {
        page::write_to(path.into());
    }
    let installer = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/install-servers");
    assert!(
        std::process::Command::new(installer)
            .status()
            .unwrap()
            .success()
    );

    let mut size = if args.iter().any(|arg| arg == "--bench") {
        Size::FULL
    } else {
        Size::TINY
    };
    if let Ok(rounds) = std::env::var("ROUNDS") {
        size.rounds = rounds.parse().unwrap();
    }
    println!(
        "Each figure is a median, with the least and the most of {} rounds.",
        size.rounds
    );
    let fixture = OnceCell::new();
    let pods = async || fixture.get_or_init(|| Fixture::new(size)).await;
    for part in parts {
        match part {
            "caches" => {
                // This part comes first, so the cluster is still empty.
                let idle = go::idle(size).await;
                caches::compare(pods().await, idle).await;
            }
            "reads" => holding::reads(pods().await).await,
            "replay" => holding::replay(pods().await).await,
            "secrets" => holding::secrets(size).await,
            "namespaces" => namespaces::compare(size).await,
            "driver" => driver::costs(size).await,
            "edits" => driver::edits(size).await,
            "operator" => operator::compare(size).await,
            "wide" => namespaces::wide(size).await,
            "crowd" => operator::in_a_crowd(size).await,
            "latency" => children::latency(size).await,
            "growth" => children::growth(size).await,
            "neighbours" => children::neighbours(size).await,
            "tokens" => passes::tokens(pods().await).await,
            "vault" => vault::compare(size).await,
            "keys" => passes::keys(pods().await).await,
            "restart" => passes::restart(pods().await).await,
            "rbac" => passes::rbac(pods().await).await,
            "probes" => passes::probes(pods().await).await,
            _ => scale::compare(pods().await).await,
        }
    }
}
