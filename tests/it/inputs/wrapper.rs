//! The scope under a stock `Controller`.

use super::*;

#[tokio::test]
async fn a_program_that_reads_a_cache_outside_any_scope_removes_nothing_and_is_told_what_to_add() {
    let scene = Scene::new().await;
    scene.input("off", json!({})).await;
    let parent = scene.cluster.get::<Parent>("p").await.unwrap();
    drop(
        scene
            .children
            .reconcile(&parent, named(["a"]))
            .await
            .unwrap(),
    );
    scene.barrier.caught_up().await.unwrap();
    let error = scene
        .children
        .reconcile(&parent, named(["b"]))
        .await
        .unwrap_err();
    assert!(error.message().contains("Barrier::scope"), "{error}");
    assert_eq!(scene.child_names().await, ["a", "b"]);

    let reconcile = async || {
        let is_off = scene.inputs.get(&beside(&parent, "off"))?.is_some();
        scene
            .children
            .reconcile(&parent, named((!is_off).then_some("a")))
            .await
    };
    let held = scene.hold("secrets");
    scene
        .cluster
        .patch::<Secret>("off", json!({"stringData": {"k": ""}}))
        .await;
    assert_eq!(
        scene.barrier.scope(reconcile()).await.unwrap_err().kind(),
        ErrorKind::Conflict
    );
    drop(held);
    eventually("the children go", async || {
        scene.barrier.scope(reconcile()).await.is_ok()
    })
    .await;
    assert!(scene.child_names().await.is_empty());
}

/// Other tests of this process read caches, so this one runs again in a process of its own.
#[tokio::test]
async fn a_program_that_reads_no_cache_needs_no_scope() {
    const ALONE: &str = "KUBE_STEADY_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let name = "inputs::wrapper::a_program_that_reads_no_cache_needs_no_scope";
        let output = tokio::process::Command::new(std::env::current_exe().unwrap())
            .args(["--exact", name])
            .env(ALONE, "1")
            .output()
            .await
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        return assert!(text.contains("1 passed"), "{text}");
    }
    let scene = Scene::new().await;
    let parent = scene.cluster.get::<Parent>("p").await.unwrap();
    drop(
        scene
            .children
            .reconcile(&parent, named(["a"]))
            .await
            .unwrap(),
    );
    scene.barrier.caught_up().await.unwrap();
    assert_eq!(scene.children.list::<ConfigMap>(&parent).unwrap().len(), 1);
    assert_eq!(
        scene
            .children
            .reconcile(&parent, ChildSet::new())
            .await
            .unwrap()
            .count(Reason::Removed),
        1
    );
}
