//! This crate beside stock kube-runtime, on real servers, each in a process of its own. Linux only.
//!
//! `cargo bench --bench compare -- [PART...] [--chart FILE]`, where a part is `caches`, `tokens`,
//! `keys`, `restart`, `rbac`, `probes` or `scale`. Under `cargo test` it runs at a tiny size.

mod caches;
mod chart;
mod fixture;
mod meter;
mod passes;
mod scale;
mod subject;

use fixture::{Fixture, Size};

#[tokio::main]
async fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    if let [flag, role, setup] = &args[..]
        && flag == "--subject"
    {
        return subject::serve(role, serde_json::from_str(setup).unwrap()).await;
    }
    const PARTS: [&str; 7] = [
        "caches", "tokens", "keys", "restart", "rbac", "probes", "scale",
    ];
    let chart = args.iter().skip_while(|arg| *arg != "--chart").nth(1);
    let named: Vec<&String> = args
        .iter()
        .filter(|arg| !arg.starts_with('-') && Some(*arg) != chart)
        .collect();
    let parts: Vec<&str> = PARTS
        .into_iter()
        .filter(|part| named.is_empty() || named.iter().any(|it| it == part))
        .collect();
    if parts.is_empty() {
        return;
    }
    let installer = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/install-servers");
    assert!(
        std::process::Command::new(installer)
            .status()
            .unwrap()
            .success()
    );

    let fixture = Fixture::new(if args.iter().any(|arg| arg == "--bench") {
        Size::FULL
    } else {
        Size::TINY
    })
    .await;
    println!(
        "Each figure is a median, with the least and the most of {} rounds.",
        fixture.size.rounds
    );
    for part in parts {
        match part {
            "caches" => caches::compare(&fixture, chart).await,
            "tokens" => passes::tokens(&fixture).await,
            "keys" => passes::keys(&fixture).await,
            "restart" => passes::restart(&fixture).await,
            "rbac" => passes::rbac(&fixture).await,
            "probes" => passes::probes(&fixture).await,
            _ => scale::compare(&fixture).await,
        }
    }
}
