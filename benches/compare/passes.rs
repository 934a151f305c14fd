//! The reconcilers' targets, the time to an RBAC error, and the probes.

use std::time::{Duration, Instant};

use k8s_openapi::api::rbac::v1::Role;
use serde_json::{Value, json};
use support::{
    consul::{Agent, Mesh, jwt},
    each, hnc,
    net::Http,
};

use crate::{
    fixture::Fixture,
    meter::{Reading, Table},
    subject::Subject,
};

const WALL_MS: (&str, &str, f64) = ("Wall ms", "wall", 1e3);
const CPU_MS: (&str, &str, f64) = ("CPU ms", "cpu", 1e3);
const REQUESTS: (&str, &str, f64) = ("Kubernetes requests", "requests", 1.0);

async fn log_in(mesh: &Mesh, jwt: &str, metas: Vec<Value>) {
    for burst in metas.chunks(10) {
        mesh.refill(&mesh.methods[0]).await;
        each(burst, |meta| mesh.login(jwt, meta.clone())).await;
    }
}

/// Seconds of CPU that the whole machine has been busy for.
pub fn machine_cpu() -> f64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let ticks: Vec<f64> = stat
        .lines()
        .next()
        .unwrap()
        .split_whitespace()
        .skip(1)
        .map(|it| it.parse().unwrap())
        .collect();
    [0, 1, 2, 5, 6].iter().map(|at| ticks[*at]).sum::<f64>() / 100.0
}

pub async fn tokens(fixture: &Fixture) {
    eprintln!("logging {} pods in", fixture.pods.len());
    let (agent, home) = (Agent::dev(json!({})).await, &fixture.namespaces[0]);
    let (mesh, jwt) = (Mesh::new(&agent, home, 1).await, jwt(home, None).await);
    log_in(
        &mesh,
        &jwt,
        fixture
            .pods
            .iter()
            .map(|pod| json!({"pod": pod.to_string(), "pod-uid": pod.uid()}))
            .collect(),
    )
    .await;
    let setup = json!({"kubeconfig": fixture.plane.kubeconfig(), "consul": agent.address, "method": mesh.methods[0]});
    let (mut ours, mut theirs) = (
        Subject::start("passes", &setup),
        Subject::start("passes", &setup),
    );
    let [mut quiet, mut busy] = <[Table; 2]>::default();
    for subject in [&mut ours, &mut theirs] {
        subject.ask("sweep").await;
    }

    for _ in 0..fixture.size.rounds {
        // Whether Consul collects garbage during a list decides its time, so these take more rounds.
        for _ in 0..fixture.size.rounds {
            quiet.add("download the list", theirs.ask("download").await);
            quiet.add("sweep", ours.ask("sweep").await);
        }
        quiet.add("1,000 narrow calls in a second", ours.ask("storm").await);
    }
    quiet.print(
        "As many tokens as pods, no orphan",
        &[
            WALL_MS,
            CPU_MS,
            ("Token lists", "token lists", 1.0),
            REQUESTS,
        ],
    );
    quiet.print_ratio("wall", "sweep", "download the list");

    let orphans = (0..fixture.pods.len() / 10)
        .map(|n| json!({"pod": format!("team-{}/gone-{n}", n % fixture.size.namespaces)}));
    let orphans: Vec<Value> = orphans.collect();
    let ways = [
        ("one at a time", "serial"),
        ("sweep", "sweep"),
        ("one at a time, 2 ms away", "serial 2"),
        ("sweep, 2 ms away", "sweep 2"),
    ];
    for (row, order) in (0..fixture.size.rounds).flat_map(|_| ways) {
        log_in(&mesh, &jwt, orphans.clone()).await;
        let before = machine_cpu();
        let mut reading = if order.starts_with("sweep") {
            &mut ours
        } else {
            &mut theirs
        }
        .ask(order)
        .await;
        assert_eq!(reading["writes"], orphans.len() as f64);
        reading.insert("machine".into(), machine_cpu() - before);
        busy.add(row, reading);
    }
    busy.print(
        "A tenth as many orphans more",
        &[
            WALL_MS,
            CPU_MS,
            ("CPU ms with the servers'", "machine", 1e3),
            REQUESTS,
        ],
    );
    ways.chunks(2)
        .for_each(|pair| busy.print_ratio("wall", pair[0].0, pair[1].0));
}

pub async fn keys(fixture: &Fixture) {
    let mut table = Table::default();
    for (row, order) in (0..fixture.size.rounds).flat_map(|_| {
        [
            ("`Api::<Pod>::list`", "list team-0"),
            ("`Workloads::live`", "usage team-0"),
        ]
    }) {
        table.add(
            row,
            Subject::start("passes", &fixture.setup()).ask(order).await,
        );
    }
    table.print(
        "The keys that a namespace's pods use",
        &[CPU_MS, ("Peak MiB", "peak", 1.0), REQUESTS, WALL_MS],
    );
    table.print_ratio("cpu", "`Api::<Pod>::list`", "`Workloads::live`");
}

pub async fn restart(fixture: &Fixture) {
    let (org, children) = (
        fixture.namespaces[0].sibling_named("org").await,
        fixture.size.pods() / 10,
    );
    eprintln!("copying Roles into {children} namespaces");
    each(0..children, async |n| {
        org.sibling_named(&format!("child-{n}")).await
    })
    .await;
    let (mut table, order) = (Table::default(), format!("propagate {children}"));
    for roles in [0..2, 2..20] {
        each(roles.clone(), async |n| {
            org.create::<Role>(&format!("role-{n}"), hnc::role("pods"))
                .await
        })
        .await;
        Subject::start("passes", &fixture.setup()).ask(&order).await;
        for _ in 0..fixture.size.rounds {
            table.add(
                &format!("{} copies each", roles.end),
                Subject::start("passes", &fixture.setup()).ask(&order).await,
            );
        }
    }
    let counts = [
        ("Writes", "writes", 1.0),
        ("Reads of an object", "gets", 1.0),
        ("Lists", "lists", 1.0),
        ("Requests, with pages", "requests", 1.0),
    ];
    table.print(
        "A restart of the propagator",
        &[&counts[..], &[CPU_MS, ("Peak MiB", "peak", 1.0), WALL_MS]].concat(),
    );
}

pub async fn rbac(fixture: &Fixture) {
    let (account, mut table) = (fixture.plane.account([]).await.unwrap(), Table::default());
    let start = || Subject::start("passes", &json!({"kubeconfig": account.kubeconfig()}));
    let ways = [
        ("one refused request", "refused"),
        ("start to the error", "rbac"),
    ];
    for (row, order) in (0..fixture.size.rounds * 4 + 1).flat_map(|_| ways) {
        let mut subject = start();
        table.add(&format!("{row}, new client"), subject.ask(order).await);
        table.add(&format!("{row}, connected"), subject.ask(order).await);
    }
    table.print("No permission to list", &[WALL_MS, REQUESTS]);
    for client in ["new client", "connected"] {
        table.print_ratio(
            "wall",
            &format!("{}, {client}", ways[1].0),
            &format!("{}, {client}", ways[0].0),
        );
    }
}

pub async fn probes(fixture: &Fixture) {
    let (mut table, spin) = (Table::default(), format!("spin {}", fixture.size.rounds));
    for (row, order) in (0..fixture.size.rounds).flat_map(|_| {
        [
            ("every worker blocked", &*spin),
            ("first sync of `Cache<Pod>`", "cache"),
        ]
    }) {
        let mut subject = Subject::start("passes", &fixture.setup());
        let (url, mut waits) = (
            format!(
                "http://127.0.0.1:{}/livez",
                subject.ask("listen").await["port"]
            ),
            Vec::new(),
        );
        let probe = async {
            loop {
                let started = Instant::now();
                assert_eq!(Http::new().get(&url).await.unwrap().0, 200);
                waits.push(started.elapsed().as_secs_f64());
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::select! { biased; never = probe => never, _ = subject.ask(order) => {} }
        waits.sort_by(f64::total_cmp);
        let figures = [
            ("probes", waits.len() as f64),
            ("p99", waits[waits.len() * 99 / 100]),
            ("max", waits[waits.len() - 1]),
        ];
        table.add(
            row,
            Reading::from(figures.map(|(name, value)| (name.to_owned(), value))),
        );
    }
    table.print(
        "`/livez`, against the kubelet's 1,000 ms",
        &[
            ("p99 ms", "p99", 1e3),
            ("Slowest ms", "max", 1e3),
            ("Probes", "probes", 1.0),
        ],
    );
}
