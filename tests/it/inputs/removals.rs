//! No removal rests on a stale read, and none waits for ever.

use kube::api::Patch;
use kube_steady::{
    projection::{Desired, Projector, Workloads},
    write::{Finalizer, StatusUpdate, StatusWriter, Writer},
};

use super::*;

/// The input `off` is gone, and the cache still has it.
async fn with_stale_switch() -> (Scene, Injection) {
    let scene = Scene::new().await;
    scene.input("off", json!({})).await;
    let held = scene.hold("secrets");
    scene.cluster.delete::<Secret>("off").await;
    (scene, held)
}

fn is_off(parent: &Parent, inputs: &Cache<Secret>) -> Result<bool> {
    Ok(inputs.get(&beside(parent, "off"))?.is_some())
}

#[tokio::test]
async fn a_child_is_kept_when_the_object_that_turns_it_off_is_stale() {
    let (scene, held) = with_stale_switch().await;
    let mut running = scene
        .run_children(
            || named(["a"]),
            |parent, inputs| Ok(named((!is_off(parent, inputs)?).then_some("a"))),
        )
        .await;
    scene.raise_size().await;
    for _ in 0..5 {
        running.assert_kept_for("off").await;
    }
    assert_eq!(scene.child_names().await, ["a"]);

    drop(held);
    scene.input("off", json!({})).await;
    eventually("it goes once the reason is true", async || {
        scene.child_names().await.is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_key_is_kept_likewise_while_the_others_update() {
    let (scene, _held) = with_stale_switch().await;
    let after = |parent: &Parent, inputs: &Cache<Secret>| {
        Ok(ChildSet::new().with(map(
            "a",
            if is_off(parent, inputs)? {
                json!({"other": "new"})
            } else {
                json!({"k": "", "other": "new"})
            },
        )))
    };
    let mut running = scene
        .run_children(
            || ChildSet::new().with(map("a", json!({"k": "", "other": ""}))),
            after,
        )
        .await;
    scene.raise_size().await;
    running.assert_kept_for("off").await;
    assert_eq!(
        json!(scene.cluster.data("a").await),
        json!({"k": "", "other": "new"})
    );
}

#[tokio::test]
async fn a_scale_down_and_a_recreate_are_kept_likewise() {
    use kube_steady::children::Kind;
    fn replicas(count: usize) -> ChildSet {
        ChildSet::new().replicas(
            serde_json::from_value::<ConfigMap>(json!({"metadata": {"generateName": "r-"}}))
                .unwrap(),
            count,
        )
    }
    fn frozen(value: &str) -> ChildSet {
        ChildSet::new().with(ConfigMap {
            immutable: Some(true),
            ..map("a", json!({"k": value}))
        })
    }
    type Desired = fn() -> ChildSet;
    let cases: [(Desired, Desired); 2] = [
        (|| replicas(2), || replicas(1)),
        (|| frozen("1"), || frozen("2")),
    ];
    for (on, off) in cases {
        let (mut scene, _held) = with_stale_switch().await;
        scene.children = Children::builder(scene.barrier.client(), OWNER)
            .namespaces([&scene.cluster.ns])
            .kind_with(Kind::of::<ConfigMap>().recreate(true))
            .start();
        let mut running = scene
            .run_children(on, move |parent, inputs| {
                Ok(if is_off(parent, inputs)? { off() } else { on() })
            })
            .await;
        let before = scene.cluster.list::<ConfigMap>().await;
        scene.raise_size().await;
        running.assert_kept_for("off").await;
        assert_eq!(scene.cluster.list::<ConfigMap>().await, before);
    }
}

#[tokio::test]
async fn a_child_is_kept_when_a_list_or_an_index_is_one_short() {
    for by_index in [false, true] {
        let scene = Scene::new().await;
        let member = json!({"metadata": {"labels": {"group": "g"}}});
        scene.input("a", member.clone()).await;
        let _held = scene.hold("secrets");
        scene.cluster.create::<Secret>("b", member).await;
        let after = move |_: &Parent, inputs: &Cache<Secret>| {
            let found = if by_index {
                inputs.by_index("group", "g")?
            } else {
                inputs.list()?
            };
            Ok(named(found.iter().map(|it| it.name_any())))
        };
        let mut running = scene.run_children(|| named(["a", "b"]), after).await;
        scene.raise_size().await;
        running.assert_kept_for("/b").await;
        assert_eq!(scene.child_names().await, ["a", "b"]);
    }
}

#[derive(Clone, Debug, kube::Resource, serde::Deserialize)]
#[resource(inherit = Secret)]
struct Picky {
    metadata: kube::api::ObjectMeta,
    #[allow(dead_code, reason = "it is there to fail")]
    data: Option<std::collections::BTreeMap<String, u8>>,
}

async fn with_unreadable_input() -> (Scene, Cache<Picky>) {
    let scene = Scene::new().await;
    scene.input("a", json!({})).await;
    scene
        .input("b", json!({"stringData": {"k": "no number"}}))
        .await;
    let picky = Cache::<Picky>::builder(scene.barrier.client())
        .namespaces([&scene.cluster.ns])
        .start();
    picky.ready(LONG).await.unwrap();
    (scene, picky)
}

#[tokio::test]
async fn a_list_that_lacks_an_unreadable_object_is_an_error() {
    let (scene, picky) = with_unreadable_input().await;
    let mut running = scene
        .run_children(
            || named(["a", "b"]),
            move |_, _| Ok(named(picky.list()?.iter().map(|it| it.name_any()))),
        )
        .await;
    scene.raise_size().await;
    let error = running.next_notable().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Invalid && error.message().contains("/b\""),
        "{error}"
    );
    assert_eq!(scene.child_names().await, ["a", "b"]);
}

#[tokio::test]
async fn the_readable_part_of_a_list_creates_and_removes_nothing() {
    let (scene, picky) = with_unreadable_input().await;
    let mut running = scene
        .run_children(
            || named(["b"]),
            move |_, _| {
                Ok(named(
                    picky.list_readable(None)?.iter().map(|it| it.name_any()),
                ))
            },
        )
        .await;
    scene.raise_size().await;
    assert_eq!(
        running.next_notable().await.unwrap_err().kind(),
        ErrorKind::Invalid
    );
    assert_eq!(scene.child_names().await, ["a", "b"]);
}

#[tokio::test]
async fn a_child_is_kept_when_the_parents_status_is_stale() {
    use kube::api::{ApiResource, DynamicObject};
    let scene = Scene::new().await;
    let kind = ApiResource::erase::<Parent>(&());
    let api = kube::Api::<DynamicObject>::namespaced_with(
        scene.cluster.client.clone(),
        &scene.cluster.ns,
        &kind,
    );
    let set_phase = async |phase| {
        api.patch_status(
            "p",
            &Default::default(),
            &Patch::Merge(json!({"status": {"phase": phase}})),
        )
        .await
        .unwrap()
    };
    let children = Children::builder_with(scene.barrier.client(), OWNER, kind.clone())
        .namespaces([&scene.cluster.ns])
        .kind::<ConfigMap>()
        .start();
    let stale = set_phase("Idle").await;
    let fresh = set_phase("Migrating").await;
    drop(
        children
            .reconcile(&fresh, named(["migration"]))
            .await
            .unwrap(),
    );
    scene.barrier.caught_up().await.unwrap();
    let outcome =
        crate::children::in_scope(&scene.cluster, children.reconcile(&stale, ChildSet::new()))
            .await;
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(scene.child_names().await, ["migration"]);
}

#[tokio::test]
async fn a_transform_of_the_parents_does_not_keep_children() {
    let scene = Scene::with(
        |it| it.transform(|parent| parent.metadata.annotations = None),
        |it| it,
    )
    .await;
    let mut running = scene
        .run_children(|| named(["a"]), |_, _| Ok(ChildSet::new()))
        .await;
    scene.raise_size().await;
    assert_eq!(
        running.next_notable().await.unwrap().count(Reason::Removed),
        1
    );
}

#[tokio::test]
async fn an_input_or_a_status_that_never_stands_still_delays_a_removal_briefly() {
    for (is_input_hot, is_status_hot) in [(true, false), (false, true), (true, true)] {
        let scene = Scene::new().await;
        scene.input("hot", json!({})).await;
        // The confirmation always comes after a change.
        let _slow = scene
            .faults
            .inject(Fault::Delay(Duration::from_millis(120)), |it| {
                matches!(it.verb(), "get" | "list")
            });
        let _running = scene
            .run_children(
                || named(["a"]),
                |_, inputs| inputs.list().map(|_| ChildSet::new()),
            )
            .await;
        let churn = async {
            for count in 0.. {
                if is_input_hot {
                    scene
                        .cluster
                        .patch::<Secret>("hot", json!({"stringData": {"count": count.to_string()}}))
                        .await;
                }
                if is_status_hot {
                    scene
                        .cluster
                        .api::<Parent>()
                        .patch_status(
                            "p",
                            &Default::default(),
                            &Patch::Merge(json!({"status": {"count": count}})),
                        )
                        .await
                        .unwrap();
                }
                tokio::time::sleep(Duration::from_millis(40)).await;
            }
        };
        let removal = async {
            scene.raise_size().await;
            let began = std::time::Instant::now();
            eventually("the child goes", async || {
                scene.child_names().await.is_empty()
            })
            .await;
            println!(
                "hot input: {is_input_hot}, hot status: {is_status_hot}, delay: {:?}",
                began.elapsed()
            );
        };
        tokio::select! { () = churn => {} () = removal => {} }
    }
}

#[tokio::test]
async fn confirming_is_free_until_a_removal_and_then_reads_only_metadata_within_the_selector() {
    let scene = Scene::with(|it| it, |it| it.labels("group")).await;
    scene
        .input("one", json!({"metadata": {"labels": {"group": "g"}}}))
        .await;
    let after = |parent: &Parent, inputs: &Cache<Secret>| {
        inputs.get(&beside(parent, "one"))?;
        Ok(named(inputs.list()?.iter().map(|it| it.name_any())))
    };
    let mut running = scene.run_children(|| named(["one", "two"]), after).await;
    scene.barrier.caught_up().await.unwrap();
    scene.faults.clear();
    scene.raise_size().await;
    assert_eq!(
        running.next_notable().await.unwrap().count(Reason::Removed),
        1
    );
    let reads = || {
        Vec::from_iter(
            scene
                .faults
                .requests()
                .iter()
                .filter(|it| it.resource() == "secrets" && it.verb() != "watch")
                .map(|it| format!("{} {:?}", it.verb(), it.param("labelSelector"))),
        )
    };
    let mut reads = reads();
    reads.sort();
    assert_eq!(reads, ["get None", "list Some(\"group\")"]);

    scene.barrier.caught_up().await.unwrap();
    scene.faults.clear();
    running.poke();
    assert_eq!(running.next().await.unwrap().changed(), 0);
    assert!(
        scene
            .faults
            .requests()
            .iter()
            .all(|it| it.verb() == "watch")
    );
}

#[tokio::test]
async fn a_writer_deletes_ten_objects_from_one_list_and_none_from_a_stale_one() {
    for is_stale in [false, true] {
        let scene = Scene::new().await;
        for count in 0..10 {
            scene.input(&format!("s{count}"), json!({})).await;
        }
        let _held = is_stale.then(|| scene.hold("secrets"));
        if is_stale {
            scene.cluster.create::<Secret>("veto", json!({})).await;
        }
        let (inputs, writer) = (
            scene.inputs.clone(),
            Writer::<Secret>::new(scene.barrier.client()),
        );
        let mut running = scene.run(move |_| {
            let (inputs, writer) = (inputs.clone(), writer.clone());
            async move {
                for secret in inputs.list()? {
                    let observed = writer
                        .observe(&ObjectRef::from_obj(&*secret))
                        .await?
                        .unwrap();
                    writer.delete(observed).await?.into_result()?;
                }
                Ok(Report::default())
            }
        });
        assert_eq!(running.next().await.is_err(), is_stale);
        assert_eq!(
            scene.cluster.list::<Secret>().await.len(),
            if is_stale { 11 } else { 0 }
        );
    }
}

#[tokio::test]
async fn a_writer_and_the_projector_keep_a_key_on_a_stale_input() {
    for way in ["update", "patch", "apply", "project"] {
        let (scene, _held) = with_stale_switch().await;
        let writer = Writer::<ConfigMap>::new(scene.barrier.client()).field_manager(OWNER);
        let workloads = Workloads::builder(scene.barrier.client())
            .namespaces([&scene.cluster.ns])
            .start();
        let projector = Arc::new(
            Projector::<ConfigMap, _>::new(scene.barrier.client(), OWNER, workloads)
                .grace(Duration::ZERO),
        );
        let [with_key, without] = [json!({"k": ""}), json!({})].map(|data| {
            scene
                .cluster
                .object::<ConfigMap>("a", json!({"data": data}))
        });
        match way {
            "project" => drop(projector.reconcile(Desired::new(with_key)).await.unwrap()),
            _ => drop(writer.apply(None, &with_key).await.unwrap()),
        }
        let inputs = scene.inputs.clone();
        let mut running = scene.run(move |parent| {
            let (inputs, writer, projector, without) = (
                inputs.clone(),
                writer.clone(),
                projector.clone(),
                without.clone(),
            );
            async move {
                assert!(is_off(&parent, &inputs)?);
                let observed = writer.observe(&beside(&parent, "a")).await?.unwrap();
                match way {
                    "update" => writer
                        .update(observed, |it| it.data = None)
                        .await?
                        .into_result()?,
                    "patch" => writer
                        .patch(observed, json!({"data": null}))
                        .await?
                        .into_result()?,
                    "apply" => writer
                        .apply(Some(observed), &without)
                        .await?
                        .into_result()?,
                    _ => return projector.reconcile(Desired::new(without)).await,
                };
                Ok(Report::default())
            }
        });
        for _ in 0..2 {
            running.poke();
            running.next().await.ok();
        }
        assert!(scene.cluster.data("a").await.contains_key("k"), "{way}");
    }
}

#[tokio::test]
async fn the_propagator_keeps_a_copy_when_its_rule_reads_a_stale_cache() {
    use kube_steady::{
        async_trait,
        propagation::{Propagator, Rule, Verdict},
    };
    struct UnlessOff(Cache<Secret>, String);
    #[async_trait]
    impl Rule<ConfigMap> for UnlessOff {
        fn targets(&self, source: &ConfigMap) -> Result<Vec<String>> {
            let is_off = self
                .0
                .get(&ObjectRef::new("off").within(&source.namespace().unwrap()))?
                .is_some();
            Ok(Vec::from_iter((!is_off).then(|| self.1.clone())))
        }

        async fn belongs(&self, source: &ConfigMap, _: &str) -> Result<Verdict> {
            Ok(if self.targets(source)?.is_empty() {
                Verdict::DoesNotBelong
            } else {
                Verdict::Belongs
            })
        }
    }
    let scene = Scene::new().await;
    let target = scene.cluster.sibling().await;
    scene.cluster.config_map("a", json!({})).await;
    let cache = Cache::builder(scene.barrier.client()).namespaces([&scene.cluster.ns, &target.ns]);
    let propagator = Propagator::new(
        cache,
        OWNER,
        UnlessOff(scene.inputs.clone(), target.ns.clone()),
    );
    assert_eq!(propagator.sweep().await.unwrap().count(Reason::Created), 1);
    scene.input("off", json!({})).await;
    let _held = scene.hold("secrets");
    scene.cluster.delete::<Secret>("off").await;
    scene.barrier.caught_up().await.unwrap();
    assert_eq!(propagator.sweep().await.unwrap().count(Reason::Deferred), 1);
    assert!(target.get::<ConfigMap>("a").await.is_some());
}

#[tokio::test]
async fn a_reconciles_own_finalizer_and_status_are_no_change_of_its_parent() {
    let scene = Scene::new().await;
    drop(
        scene
            .run_children(|| named(["a"]), |_, _| Ok(ChildSet::new()))
            .await,
    );
    let client = scene.barrier.client();
    let pieces = Arc::new((
        Finalizer::<Parent>::new(client.clone(), "steady.test/cleanup"),
        StatusWriter::<Parent>::new(client),
        scene.children.clone(),
    ));
    scene.barrier.caught_up().await.unwrap();
    let mut running = scene.run(move |parent| {
        let pieces = pieces.clone();
        async move {
            let (finalizer, status, children) = &*pieces;
            let apply = async |parent: Arc<Parent>| {
                status
                    .set(
                        &parent,
                        StatusUpdate::new().condition("Progressing", true, "Pruning", ""),
                    )
                    .await?;
                children.reconcile(&parent, ChildSet::new()).await
            };
            finalizer
                .reconcile(&parent, apply, async |_| unreachable!())
                .await
        }
    });
    assert_eq!(running.next().await.unwrap().count(Reason::Removed), 1);
}

#[tokio::test]
async fn a_list_of_children_is_an_input_too() {
    let scene = Scene::new().await;
    drop(
        scene
            .run_children(|| named(["a", "done"]), |_, _| Ok(ChildSet::new()))
            .await,
    );
    scene.barrier.caught_up().await.unwrap();
    let _held = scene.hold("configmaps");
    scene.cluster.delete::<ConfigMap>("done").await;
    let children = scene.children.clone();
    let mut running = scene.run(move |parent| {
        let children = children.clone();
        async move {
            let is_done = children
                .list::<ConfigMap>(&parent)?
                .iter()
                .any(|it| it.name_any() == "done");
            children
                .reconcile(
                    &parent,
                    named(["done"].into_iter().chain((!is_done).then_some("a"))),
                )
                .await
        }
    });
    running.assert_kept_for("done").await;
}
