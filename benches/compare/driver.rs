//! `Driver` beside kube's `Controller`. The server is in memory, so only the queues are measured.

use serde_json::json;

use crate::{fixture::Size, meter::Table, subject::Subject};

pub const DRIVER: &str = "`Driver`";
const CONTROLLER: &str = "`Controller`";

/// What each reconcile returns, and the heading of its column.
const ACTIONS: [(&str, &str); 4] = [
    ("await", "`await_change`"),
    ("whole", "Requeue in 1 s"),
    ("fraction", "In 0.5 s"),
    ("jitter", "In a random time"),
];

fn start(runner: &str, keys: usize) -> Subject {
    // The subject brings its own server, so its client is never used.
    let setup = json!({"url": "http://127.0.0.1", "runner": runner, "keys": keys});
    Subject::start("driver", &setup)
}

pub async fn costs(size: Size) {
    let mut table = Table::default();
    for round in 1..=size.rounds {
        eprintln!("driver: round {round}");
        for &keys in size.keys {
            for runner in [DRIVER, CONTROLLER] {
                for (action, _) in ACTIONS {
                    let reading = start(runner, keys).ask(&format!("run {action}")).await;
                    let figures = [
                        (format!("{action} cpu"), reading["cpu"] / keys as f64),
                        (format!("{action} peak"), reading["peak"]),
                    ];
                    table.add(&format!("{runner}, {keys} keys"), figures.into());
                }
            }
        }
    }
    let print = |title, figure, factor| {
        let figures = ACTIONS.map(|(action, heading)| (heading, format!("{action} {figure}")));
        let columns = figures
            .each_ref()
            .map(|(heading, figure)| (*heading, &**figure, factor));
        table.print(title, &columns);
    };
    print("CPU µs for a reconcile", "cpu", 1e6);
    print("Peak MiB, with the cache", "peak", 1.0);
}

pub async fn edits(size: Size) {
    let mut table = Table::default();
    for runner in (0..size.rounds).flat_map(|_| [DRIVER, CONTROLLER]) {
        table.add(runner, start(runner, size.keys[0]).ask("edit").await);
    }
    table.print("An edit behind the backlog", &[("Wait ms", "wait", 1e3)]);
    table.print_ratio("wait", CONTROLLER, DRIVER);
}
