//! Go's informer, as kube-controller-manager runs it.

use std::time::{Duration, Instant};

use kube_steady::testing::ControlPlane;

use crate::{
    fixture::Size,
    meter::{Reading, Table, mebibytes},
};

/// Starts the one controller that needs little but a pod informer, and waits for its first sync.
/// The process also has an informer of PersistentVolumeClaims, and an index of pods by their claims.
pub async fn first_sync(plane: &ControlPlane) -> Reading {
    let started = Instant::now();
    let flags = [
        "--controllers=persistentvolumeclaim-protection-controller",
        "-v=2",
    ];
    let process = plane.controller_manager(&flags).unwrap();
    let is_synced =
        |line: &str| line.contains("Caches are synced") && line.contains("PVC protection");
    while !process.log().lines().any(is_synced) {
        process.check().unwrap();
        assert!(started.elapsed() < support::LONG, "{}", process.log());
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let pid = process.id().to_string();
    Reading::from([
        ("cpu".into(), cpu_seconds(&pid)),
        ("peak".into(), mebibytes(&pid, "VmHWM:")),
    ])
}

/// What the process takes with no pod at all.
pub async fn idle(size: Size) -> Reading {
    let plane = ControlPlane::shared().await.unwrap();
    let mut table = Table::default();
    for _ in 0..size.rounds {
        table.add("Go", first_sync(plane).await);
    }
    ["cpu", "peak"]
        .map(|figure| (figure.to_owned(), table.median("Go", figure)))
        .into()
}

fn cpu_seconds(pid: &str) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let (_, after_name) = stat.rsplit_once(')').unwrap();
    let user_and_system = after_name.split_whitespace().skip(11).take(2);
    user_and_system
        .map(|ticks| ticks.parse::<f64>().unwrap())
        .sum::<f64>()
        / 100.0
}
