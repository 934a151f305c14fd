//! Why a key runs.

use k8s_openapi::api::apps::v1::Deployment;
use support::logs::Logs;

use super::*;

#[tokio::test(start_paused = true)]
async fn an_edit_is_told_from_another_change() {
    let (logs, _capturing) = Logs::capture("info");
    let apps = MemoryCache::<Deployment>::new(|it| it);
    let reconcile = async |_, _| {
        tracing::info!("at work");
        Ok(Action::await_change())
    };
    let mut outcomes = Driver::new(&apps.cache()).drive(reconcile, Arc::new(()));
    let mut metadata = json!({"generation": 1});
    for (field, value, cause) in [
        ("uid", json!("1"), "edit"),
        ("labels", json!({"a": "b"}), "change"),
        ("generation", json!(2), "edit"),
        ("uid", json!("2"), "edit"),
        ("deletionTimestamp", json!("2026-01-01T00:00:00Z"), "edit"),
        ("labels", json!({}), "change"),
        ("generation", json!(null), "edit"),
        ("labels", json!({"a": "b"}), "edit"),
    ] {
        metadata[field] = value;
        apps.insert(&object("a", json!({"metadata": metadata})))
            .unwrap();
        assert_eq!(within(1, &mut outcomes).await, ["a"]);
        let text = logs.text();
        let last = text.lines().last().unwrap();
        assert!(
            last.contains(&format!("cause={cause:?}")),
            "{field}: {last}"
        );
    }
}
