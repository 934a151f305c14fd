//! The first and the second sweep of Vault's tokens, beside the loop that a user would write.

use kube_steady::testing::ControlPlane;
use serde_json::json;
use support::{
    Cluster, each,
    vault::{Admin, Mount, VaultServer},
};

use crate::{fixture::Size, meter::Table, passes::machine_cpu, subject::Subject};

pub async fn compare(size: Size) {
    let plane = ControlPlane::start().await.unwrap();
    let (cluster, vault) = (Cluster::on(&plane).await, VaultServer::dev().await);
    let mount = Mount::new(&vault, &[&cluster]).await;
    let setup =
        json!({"kubeconfig": plane.kubeconfig(), "vault": vault.address, "mount": mount.name});

    let mut started = 0;
    for (title, count) in [("A few", size.pods() / 100), ("Many", size.pods())] {
        eprintln!("logging {count} pods in to Vault");
        each(started..count, async |n| {
            mount.start_pod(&cluster, &format!("pod-{n}")).await
        })
        .await;
        started = count;

        let mut table = Table::default();
        for _ in 0..size.rounds.min(3) {
            for (who, order) in [
                ("loop", "loop 1"),
                ("loop, 16 at once", "loop 16"),
                ("reaper", "reaper"),
            ] {
                let mut subject = Subject::start("vault", &setup);
                for sweep in ["first", "second"] {
                    let (requests, cpu) = (requests_served(&vault).await, machine_cpu());
                    let mut reading = subject.ask(order).await;
                    reading.insert("machine".into(), machine_cpu() - cpu);
                    reading.insert("vault".into(), requests_served(&vault).await - requests);
                    assert_eq!(reading["kept"], count as f64);
                    table.add(&format!("{who}, {sweep} sweep"), reading);
                }
            }
        }
        table.print(
            &format!("{title} Vault tokens"),
            &[
                ("Vault requests", "vault", 1.0),
                ("Kubernetes requests", "requests", 1.0),
                ("Wall ms", "wall", 1e3),
                ("CPU ms", "cpu", 1e3),
                ("CPU ms with the servers'", "machine", 1e3),
                ("Peak MiB", "peak", 1.0),
                ("MiB afterwards", "steady", 1.0),
            ],
        );
    }
}

/// Vault's own count of the requests that it has served.
async fn requests_served(vault: &Admin) -> f64 {
    let answer = vault.send("GET", "sys/metrics?format=prometheus", &vault.token, None);
    let metrics = answer.await.unwrap().into_body();
    let mut lines = metrics.lines();
    let count = lines.find_map(|line| line.strip_prefix("vault_core_handle_request_count "));
    count.unwrap().parse().unwrap()
}
