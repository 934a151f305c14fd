//! First sync, watch events, a relist, and an index.

use k8s_openapi::api::core::v1::Pod;
use rustix::process::Signal;
use support::unique;

use crate::{chart, fixture::Fixture, meter::Table, subject::Subject};

/// Ours first: the others' relists are long, and a deafened watch may expire by itself meanwhile.
const ROLES: [&str; 7] = [
    "Pods",
    "Cache<Pod>",
    "Cache<Pod> and store()",
    "tuned",
    "stock, cleared",
    "stock",
    "floor",
];

pub async fn compare(fixture: &Fixture, chart: Option<&String>) {
    let [mut sync, mut single, mut backlog, mut relist, mut index] = <[Table; 5]>::default();
    let (home, events) = (&fixture.namespaces[0], fixture.size.pods() / 10);
    for round in 1..=fixture.size.rounds {
        eprintln!("caches: round {round}");
        // A subject has caught up when it has the pod that was created last.
        let markers = std::cell::RefCell::new(Vec::new());
        let mark = async || {
            let pod = home.pod(&unique("marker")).await;
            markers.borrow_mut().push(pod.clone());
            pod
        };
        let (mut subjects, marker) = (Vec::new(), mark().await);
        for role in ROLES {
            let mut subject = Subject::start(role, &fixture.setup());
            sync.add(role, subject.ask(&format!("await {marker}")).await);
            subjects.push((role, subject));
        }
        for (table, stopped) in [(&mut single, false), (&mut backlog, true)] {
            for (_, subject) in &mut subjects {
                subject.ask("start").await;
                subject.signal(if stopped { Signal::STOP } else { Signal::CONT });
            }
            fixture.touch(events).await;
            let marker = mark().await;
            for (role, subject) in &mut subjects {
                subject.signal(Signal::CONT);
                table.add(role, subject.ask(&format!("await {marker}")).await);
            }
        }
        for (_, subject) in &mut subjects {
            subject.ask("deafen").await;
        }
        fixture.touch(fixture.size.pods() / 100 - 1).await;
        let marker = mark().await;
        // The marker's event must be lost too, so it is left time to arrive.
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        for (role, mut subject) in subjects {
            relist.add(role, subject.ask(&format!("relist {marker}")).await);
        }
        for pod in markers.into_inner() {
            home.delete::<Pod>(pod.name()).await;
        }
        index.add(
            "Cache<Pod>",
            Subject::start("passes", &fixture.setup())
                .ask("index")
                .await,
        );
    }

    let columns = [
        ("CPU s", "cpu", 1.0),
        ("Peak MiB", "peak", 1.0),
        ("Steady MiB", "steady", 1.0),
        ("Requests", "requests", 1.0),
        ("Wall s", "wall", 1.0),
    ];
    let ratios = |table: &Table, figures: &[&str]| {
        for (figure, (larger, smaller)) in figures.iter().flat_map(|it| {
            [
                ("stock", "Pods"),
                ("tuned", "Pods"),
                ("stock", "Cache<Pod>"),
            ]
            .map(|pair| (it, pair))
        }) {
            table.print_ratio(figure, larger, smaller);
        }
    };
    sync.print("First sync", &columns);
    ratios(&sync, &["cpu", "peak"]);
    for (table, title) in [
        (&single, "Watch events, one at a time"),
        (&backlog, "Watch events, from a backlog"),
    ] {
        table.print(
            title,
            &[
                ("CPU µs an event", "cpu", 1e6 / (events + 1) as f64),
                ("Requests", "requests", 1.0),
            ],
        );
        ratios(table, &["cpu"]);
    }
    relist.print(
        "A relist in which 1% changed",
        &[&columns[..], &[("Events", "events", 1.0)]].concat(),
    );
    ratios(&relist, &["cpu", "peak"]);
    index.print(
        "The ten pods that use a ConfigMap",
        &[
            ("Index µs", "lookup", 1e6),
            ("Index µs, first use of a key", "cold", 1e6),
            ("Scan µs", "scan", 1e6),
        ],
    );
    println!(
        "- scan / index = {:.0}",
        index.median("Cache<Pod>", "scan") / index.median("Cache<Pod>", "lookup")
    );

    if let Some(path) = chart {
        let bars = |table: &Table, figure| {
            ["stock", "stock, cleared", "Cache<Pod>", "tuned", "Pods"]
                .map(|role| (role, table.median(role, figure)))
                .to_vec()
        };
        let panels = [
            ("CPU for the first sync, s", bars(&sync, "cpu")),
            ("Peak memory in a relist, MiB", bars(&relist, "peak")),
        ];
        std::fs::write(path, chart::svg(&panels)).unwrap();
    }
}
