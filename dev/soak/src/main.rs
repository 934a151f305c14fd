//! The program behind `scripts/soak`.

mod apps;

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use apps::Apps;
use k8s_openapi::api::{
    core::v1::Pod,
    rbac::v1::{Role, RoleBinding},
};
use serde_json::json;
use support::{
    Cluster,
    consul::{Agent, Mesh},
    each, eventually,
    fdb::{CONFIG, Fdb, required_keys, spec},
    hnc,
    programs::Running,
};

const NAMES: [&str; 5] = [
    "consul_tokens",
    "fdb_config",
    "propagate_rbac",
    "app_operator 1",
    "app_operator 2",
];
const RESTART_EVERY: Duration = Duration::from_secs(30);

/// Resident memory in MiB, and open sockets.
fn footprint(example: &Running) -> [f64; 2] {
    example.0.check().unwrap();
    let process = format!("/proc/{}", example.0.id());
    let status = std::fs::read_to_string(format!("{process}/status")).unwrap();
    let kilobytes: f64 = status
        .split_once("RssAnon:")
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let files = std::fs::read_dir(format!("{process}/fd"))
        .unwrap()
        .filter_map(|entry| entry.ok()?.path().read_link().ok());
    [
        kilobytes / 1024.0,
        files
            .filter(|file| file.to_string_lossy().starts_with("socket:"))
            .count() as f64,
    ]
}

#[tokio::main]
async fn main() {
    let length = Duration::from_secs(
        std::env::args()
            .nth(1)
            .and_then(|it| it.parse().ok())
            .expect("a number of seconds"),
    );
    let (plane, agent) = (
        hnc::plane().await,
        Agent::spawn(&["-server", "-bootstrap"], json!({"data_dir": "data"})),
    );
    agent.ready().await;
    let (shop, org) = (
        Cluster::named(&plane, "shop").await,
        Cluster::named(&plane, "org").await,
    );
    let (mesh, fdb) = (
        Mesh::new(&agent, &shop, 4).await,
        Fdb::new(Cluster::named(&plane, "db").await, spec(true, true)).await,
    );
    let children = each(0..10, async |n| {
        hnc::child(&org, &format!("team-{n}")).await
    })
    .await;
    org.create::<Role>("steady", hnc::role("pods")).await;
    org.create::<RoleBinding>("steady", hnc::binding("steady", "ann"))
        .await;
    let apps = Apps::start(Cluster::named(&plane, "apps").await).await;
    let [tokens, keys, roles] = [
        mesh.reaper(&shop).args(&["--grace", "2"]),
        fdb.operator("2"),
        hnc::operator(&plane),
    ]
    .map(|it| it.spawn());
    let examples = [&tokens, &keys, &roles, &apps.replicas[0], &apps.replicas[1]];
    eventually("the copies are there", async || {
        hnc::copies(&plane).await.len() == 2 * children.len()
    })
    .await;
    let steady_copies = hnc::copies(&plane).await;

    let (mut live, mut gone, mut samples) = (VecDeque::new(), Vec::new(), Vec::new());
    let (started, mut restarts, mut random) = (Instant::now(), 0, fastrand::Rng::with_seed(8));
    let mut round = 0;
    while started.elapsed() < length {
        round += 1;
        let name = format!("web-{round}");
        live.push_back((mesh.start_pod(&shop, &name).await, name));
        if let Some((token, name)) = (live.len() > 50).then(|| live.pop_front()).flatten() {
            shop.delete::<Pod>(&name).await;
            gone.push(token);
        }
        if round % 40 == 0 {
            let tls = random.bool();
            fdb.set_spec(spec(tls || random.bool(), tls)).await;
        }
        fdb.make_pods_ready().await;
        match round % 10 {
            1 => drop(org.create::<Role>("fleeting", hnc::role("secrets")).await),
            6 => org.delete::<Role>("fleeting").await,
            _ => {}
        }
        apps.churn(round, &mut random).await;

        let tokens: Vec<String> = live.iter().map(|(token, _)| token.clone()).collect();
        assert_eq!(
            mesh.surviving(&tokens).await,
            tokens.len(),
            "a live pod's token was revoked"
        );
        // A pod that is there before and after the read was there during it.
        let (before, keys, after) = (
            fdb.0.list::<Pod>().await,
            fdb.0.data(CONFIG).await,
            fdb.0.list::<Pod>().await,
        );
        let needed = before
            .iter()
            .filter(|pod| after.iter().any(|it| it.metadata.uid == pod.metadata.uid))
            .flat_map(required_keys);
        needed.for_each(|key| assert!(keys.contains_key(&key), "a pod lost the key {key}"));
        let copies = hnc::copies(&plane).await;
        assert!(
            steady_copies
                .iter()
                .all(|(place, was)| copies.get(place) == Some(was)),
            "a copy that was right was written to"
        );
        apps.check().await;
        samples.push(examples.map(footprint));

        if started.elapsed() > RESTART_EVERY * (restarts + 1) {
            restarts += 1;
            let who = if restarts % 2 == 1 {
                "kube-apiserver"
            } else {
                "Consul"
            };
            println!(
                "{:>4}s: round {round}; restarting {who}; {:.1?}",
                started.elapsed().as_secs(),
                samples.last().unwrap()
            );
            if restarts % 2 == 1 {
                apps.resume();
                plane.restart().await.unwrap();
            } else {
                apps.pause_leader().await;
                agent.restart();
                agent.ready().await;
            }
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }

    eventually("every orphan is revoked", async || {
        mesh.surviving(&gone).await == 0
    })
    .await;
    fdb.settle().await;
    let handovers = apps.settle().await;
    println!(
        "\n{round} pods started, {} orphans revoked, {restarts} restarts, {handovers} changes of \
         leader; nothing was wrongly removed",
        gone.len()
    );
    println!(
        "{:<16}{:>28}{:>28}",
        "median of", "heap MiB, 2nd and 4th quarter", "sockets, likewise"
    );
    let mut flat = true;
    for (at, name) in NAMES.iter().enumerate() {
        let median = |quarter: usize, figure: usize| {
            let mut values: Vec<f64> = samples
                .chunks(samples.len().div_ceil(4))
                .nth(quarter)
                .unwrap()
                .iter()
                .map(|it| it[at][figure])
                .collect();
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        };
        let (memory, sockets) = ([median(1, 0), median(3, 0)], [median(1, 1), median(3, 1)]);
        println!(
            "{name:<16}{:>28}{:>28}",
            format!("{memory:.1?}"),
            format!("{sockets:?}")
        );
        flat &= memory[1] <= memory[0] * 1.1 + 0.5 && sockets[1] <= sockets[0] * 1.25 + 2.0;
        examples[at].terminate().await;
    }
    assert!(flat, "memory or connections grew");
}
