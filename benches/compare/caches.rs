//! First sync, watch events and a relist.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use rustix::process::Signal;
use serde_json::json;
use support::{net::spool, unique};

use crate::{
    chart,
    fixture::Fixture,
    go,
    meter::{Reading, Table, short},
    page,
    subject::Subject,
};

pub const CACHE: &str = "`Cache<Pod>`";
pub const WITH_STORE: &str = "`Cache<Pod>` and `store()`";
pub const PODS: &str = "`Pods`";
pub const CLEARED: &str = "reflector, cleared";
pub const STOCK: &str = "reflector";
pub const METADATA: &str = "metadata reflector";
const GO: &str = "Go's informer";

/// Ours first: the others' relists are long, and a deafened watch may expire by itself meanwhile.
const ROLES: [&str; 7] = [CACHE, WITH_STORE, PODS, CLEARED, STOCK, METADATA, "floor"];

/// The server has sent an event by this long after the write.
const TIME_TO_ARRIVE: Duration = Duration::from_millis(500);

pub async fn compare(fixture: &Fixture, idle_go: Reading) {
    let [mut sync, mut go, mut events, mut relist] = <[Table; 4]>::default();
    let home = &fixture.namespaces[0];
    let touched = fixture.size.pods() / 10;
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
        let mut of_go = go::first_sync(fixture.plane).await;
        go.add("with the pods", of_go.clone());
        go.add("with none", idle_go.clone());
        of_go
            .iter_mut()
            .for_each(|(figure, value)| *value -= idle_go[figure]);
        sync.add(GO, of_go);
        for role in ROLES {
            let mut subject = Subject::start(role, &fixture.setup());
            sync.add(role, subject.ask(&format!("await {marker}")).await);
            subjects.push((role, subject));
        }
        for (_, subject) in &mut subjects {
            subject.ask("start").await;
        }
        fixture.touch(touched).await;
        let marker = mark().await;
        for (role, subject) in &mut subjects {
            let cpu = subject.ask(&format!("await {marker}")).await["cpu"];
            events.add(role, [("single".into(), cpu / (touched + 1) as f64)].into());
        }
        for (_, subject) in &mut subjects {
            subject.ask("deafen").await;
        }
        fixture.touch(fixture.size.pods() / 100 - 1).await;
        let marker = mark().await;
        // The marker's event must be lost too, so it is left time to arrive.
        tokio::time::sleep(TIME_TO_ARRIVE).await;
        for (role, mut subject) in subjects {
            relist.add(role, subject.ask(&format!("relist {marker}")).await);
        }
        for pod in markers.into_inner() {
            home.delete::<Pod>(pod.name()).await;
        }
    }
    backlog(fixture, touched, &mut events).await;

    let cpu = ("CPU s", "cpu", 1.0);
    let peak = ("Peak MiB", "peak", 1.0);
    let wall = ("Wall s", "wall", 1.0);
    sync.print(
        "First sync",
        &[cpu, peak, wall, ("Requests", "requests", 1.0)],
    );
    go.print("kube-controller-manager", &[cpu, peak]);
    relist.print(
        "A relist in which 1% changed",
        &[cpu, peak, ("Events", "events", 1.0)],
    );
    events.print(
        "CPU µs for a watch event",
        &[
            ("From a backlog", "backlog", 1e6),
            ("One at a time", "single", 1e6),
        ],
    );

    let pairs = [(CACHE, GO), (CACHE, CLEARED), (PODS, METADATA)];
    let figures = [
        (&sync, "peak"),
        (&relist, "peak"),
        (&sync, "cpu"),
        (&events, "backlog"),
    ];
    let rows = pairs.map(|(ours, theirs)| {
        let ratios = figures.map(|(table, figure)| {
            let of_theirs = match (theirs, figure) {
                (GO, "backlog") => return String::new(),
                // Nothing makes it relist, so its first sync stands in.
                (GO, _) => sync.median(GO, figure),
                _ => table.median(theirs, figure),
            };
            short(of_theirs / table.median(ours, figure))
        });
        [vec![ours.to_owned(), theirs.to_owned()], ratios.into()].concat()
    });
    let headings = [
        "How many times less",
        "Than",
        "Memory, first sync",
        "Memory, relist",
        "CPU, first sync",
        "CPU, an event",
    ];
    page::table(&headings, rows);

    let bars = |figure| {
        let roles = [GO, CLEARED, CACHE];
        roles.map(|role| (role, sync.median(role, figure))).to_vec()
    };
    page::chart(&chart::svg(&[
        ("Peak memory, MiB", bars("peak")),
        ("CPU for the first sync, s", bars("cpu")),
    ]));
}

/// Stops the subjects while pods change, and lets each catch up in turn.
///
/// A socket holds only part of the backlog. Without the spool, a subject that is faster than the
/// server would wake up for each of the remaining events, as it does for one at a time.
async fn backlog(fixture: &Fixture, touched: usize, events: &mut Table) {
    eprintln!("caches: backlogs");
    let home = &fixture.namespaces[0];
    let (_spool, kubeconfig) = spool(fixture.plane.kubeconfig()).await;
    let mut marker = home.pod(&unique("marker")).await;
    let mut subjects = Vec::new();
    for role in ROLES {
        let mut subject = Subject::start(role, &json!({"kubeconfig": kubeconfig}));
        subject.ask(&format!("await {marker}")).await;
        subjects.push((role, subject));
    }
    // These rounds are short, so there is time for more of them.
    for _ in 0..3 * fixture.size.rounds {
        for (_, subject) in &mut subjects {
            subject.ask("start").await;
            subject.signal(Signal::STOP);
        }
        home.delete::<Pod>(marker.name()).await;
        fixture.touch(touched).await;
        marker = home.pod(&unique("marker")).await;
        tokio::time::sleep(TIME_TO_ARRIVE).await;
        for (role, subject) in &mut subjects {
            subject.signal(Signal::CONT);
            let cpu = subject.ask(&format!("await {marker}")).await["cpu"];
            events.add(role, [("backlog".into(), cpu / touched as f64)].into());
        }
    }
    home.delete::<Pod>(marker.name()).await;
}
