//! The program `propagate_rbac`.

use kube::{Api, api::Patch};
use kube_steady::testing::ControlPlane;

use super::*;
use support::{
    cluster::delete_crd,
    hnc::{binding, child, role, set_parent},
};

async fn roles(namespace: &Cluster<'_>) -> Vec<String> {
    namespace
        .list::<Role>()
        .await
        .iter()
        .map(|it| it.name_any())
        .collect()
}

async fn gets(namespace: &Cluster<'_>, expected: &[&str]) {
    eventually(&format!("{} has {expected:?}", namespace.ns), async || {
        roles(namespace).await == expected
    })
    .await;
}

async fn tree_labels(namespace: &Cluster<'_>) -> Vec<String> {
    let labels = namespace
        .namespace()
        .await
        .unwrap()
        .metadata
        .labels
        .unwrap();
    labels
        .iter()
        .filter_map(|(name, depth)| {
            Some(format!(
                "{}={depth}",
                name.strip_suffix(".tree.hnc.x-k8s.io/depth")?
            ))
        })
        .collect()
}

async fn once(plane: &ControlPlane) -> String {
    hnc::operator(plane)
        .args(&["--once"])
        .output()
        .await
        .expect_code(0)
        .stdout
}

/// `org` has the children `a` and `b`, and `leaf` is under `a`. Each of the three has a Role.
async fn org(plane: &ControlPlane) -> [Cluster<'_>; 4] {
    let org = Cluster::named(plane, "org").await;
    let (a, b) = (child(&org, "a").await, child(&org, "b").await);
    let leaf = child(&a, "leaf").await;
    for namespace in [&org, &a, &b] {
        namespace
            .create::<Role>(&format!("of-{}", namespace.ns), role("pods"))
            .await;
    }
    org.create::<RoleBinding>("admins", binding("of-org", "ann"))
        .await;
    [org, a, b, leaf]
}

#[tokio::test]
async fn a_running_operator_follows_the_tree_the_sources_and_their_selectors() {
    let plane = hnc::plane().await;
    let _controllers = plane
        .controller_manager(&["--controllers=namespace-controller"])
        .unwrap();
    let [org, a, b, leaf] = &org(&plane).await;
    let account =
        crate::production::account_for(&plane, &hnc::operator(&plane).args(&["--print-rbac"]))
            .await;
    let running = hnc::operator(&plane)
        .kubeconfig(account.kubeconfig())
        .spawn();
    gets(leaf, &["of-a", "of-org"]).await;
    eventually("it has labels", async || {
        tree_labels(leaf).await == ["a=1", "leaf=0", "org=2"] && tree_labels(org).await == ["org=0"]
    })
    .await;
    let common = leaf.get::<Role>("of-org").await.unwrap();
    assert_eq!(common.labels()["hnc.x-k8s.io/inherited-from"], "org");

    set_parent(leaf, "b").await;
    gets(leaf, &["of-b", "of-org"]).await;
    eventually("its labels follow", async || {
        tree_labels(leaf).await == ["b=1", "leaf=0", "org=2"]
    })
    .await;
    assert_eq!(leaf.uid::<Role>("of-org").await, common.uid());
    leaf.patch::<Role>("of-org", role("secrets")).await;
    eventually("an edit is undone", async || {
        leaf.get::<Role>("of-org").await.unwrap().rules == common.rules
    })
    .await;

    b.create::<Role>("both", role("secrets")).await;
    gets(leaf, &["both", "of-b", "of-org"]).await;
    org.create::<Role>("both", role("pods")).await;
    eventually("the highest ancestor wins", async || {
        leaf.get::<Role>("both").await.unwrap().rules == common.rules
    })
    .await;
    assert_ne!(
        b.get::<Role>("both").await.unwrap().rules,
        common.rules,
        "a user's namesake stays"
    );
    for namespace in [org, b] {
        namespace.delete::<Role>("both").await;
    }

    let annotate = async |annotations: serde_json::Value| {
        let all = ["select", "treeSelect", "none"].map(|name| {
            (
                format!("propagate.hnc.x-k8s.io/{name}"),
                annotations[name].clone(),
            )
        });
        org.patch::<Role>(
            "of-org",
            json!({"metadata": {"annotations": serde_json::Map::from_iter(all)}}),
        )
        .await;
    };
    let reach = async |expected: [bool; 3]| {
        let has = async |it: &Cluster<'_>| it.get::<Role>("of-org").await.is_some();
        eventually(&format!("its reach is {expected:?}"), async || {
            [has(a).await, has(b).await, has(leaf).await] == expected
        })
        .await;
    };
    annotate(json!({"treeSelect": "b, !leaf"})).await;
    reach([false, true, false]).await;
    annotate(json!({"none": "true"})).await;
    reach([false; 3]).await;
    annotate(json!({"select": "env in (prod), org.tree.hnc.x-k8s.io/depth"})).await;
    let namespaces: Api<k8s_openapi::api::core::v1::Namespace> = Api::all(org.client.clone());
    namespaces
        .patch(
            "a",
            &Default::default(),
            &Patch::Merge(json!({"metadata": {"labels": {"env": "prod"}}})),
        )
        .await
        .unwrap();
    reach([true, false, false]).await;
    let uid = a.uid::<Role>("of-org").await;
    for bad in [
        json!({"select": "env in (("}),
        json!({"select": "env!=prod"}),
        json!({"treeSelect": "a, b"}),
        json!({"none": "maybe"}),
    ] {
        annotate(bad).await;
        assert!(once(&plane).await.contains("cannot_tell a/of-org"));
    }
    assert_eq!(
        (a.uid::<Role>("of-org").await, b.uid::<Role>("of-org").await),
        (uid, None)
    );
    annotate(json!({})).await;
    reach([true; 3]).await;

    set_parent(a, "").await;
    gets(a, &["of-a"]).await;
    leaf.delete_namespace().await;
    eventually("a namespace with copies can be deleted", async || {
        leaf.namespace().await.is_none()
    })
    .await;
    running.terminate().await;
    assert!(
        !running.0.log().contains("forbidden for"),
        "{}",
        running.0.log()
    );
}

#[tokio::test]
async fn it_catches_up_on_what_happened_while_it_was_down_and_freezes_on_doubt() {
    let plane = hnc::plane().await;
    let [org, a, b, leaf] = &org(&plane).await;
    org.create::<Role>(
        "finalized",
        json!({"metadata": {"finalizers": ["example.test/x"]}}),
    )
    .await;
    let writes = hnc::writes_served(&plane).await;
    assert!(
        hnc::operator(&plane)
            .args(&["--once", "--dry-run"])
            .output()
            .await
            .expect_code(0)
            .stdout
            .starts_with("dry run: 7 changed")
    );
    assert_eq!(hnc::writes_served(&plane).await, writes);
    assert!(once(&plane).await.starts_with("7 changed"));
    let writes = hnc::writes_served(&plane).await;
    assert!(
        once(&plane).await.starts_with("0 changed") && hnc::writes_served(&plane).await == writes
    );

    a.delete::<Role>("of-a").await;
    org.delete::<RoleBinding>("admins").await;
    org.create::<RoleBinding>("admins", binding("another", "ann"))
        .await;
    assert!(once(&plane).await.contains("3 recreated, 1 removed"));
    assert_eq!(
        (
            roles(leaf).await,
            leaf.get::<RoleBinding>("admins")
                .await
                .unwrap()
                .role_ref
                .name
        ),
        (vec!["of-org".into()], "another".into())
    );

    org.delete::<Role>("of-org").await;
    org.create::<Role>("newer", role("pods")).await;
    for broken in ["missing", "Not A Name", "leaf", "a", "vanished"] {
        match broken {
            "vanished" => drop(
                hnc::configurations(a)
                    .delete("hierarchy", &Default::default())
                    .await
                    .unwrap(),
            ),
            parent => set_parent(a, parent).await,
        }
        once(&plane).await;
        assert_eq!(
            (roles(a).await, roles(leaf).await),
            (vec!["of-org".into()], vec!["of-org".into()]),
            "{broken}"
        );
        assert_eq!(tree_labels(leaf).await, ["a=1", "leaf=0", "org=2"]);
    }
    assert_eq!(roles(b).await, ["newer", "of-b"]);
    set_parent(a, "org").await;
    once(&plane).await;
    assert_eq!(roles(leaf).await, ["newer"]);

    let mut hncs = role("secrets");
    hncs["metadata"] = json!({"labels": {"hnc.x-k8s.io/inherited-from": "org"}});
    let uid = a.create::<Role>("legacy", hncs).await.uid();
    assert!(
        once(&plane).await.starts_with("0 changed"),
        "a copy is never a source"
    );
    org.create::<Role>("legacy", role("pods")).await;
    assert!(
        hnc::operator(&plane)
            .args(&["--once", "--adopt"])
            .output()
            .await
            .expect_code(0)
            .stdout
            .contains("adopted a/legacy")
    );
    assert_eq!(a.uid::<Role>("legacy").await, uid);

    let (before, running) = (
        hnc::copies(&plane).await,
        hnc::operator(&plane)
            .args(&["--probes", "127.0.0.1:0"])
            .spawn(),
    );
    crate::production::probe_until(&running.probes().await, "/readyz", 200).await;
    delete_crd(&org.client, hnc::CRD).await;
    running.logs("not served").await;
    assert!(
        hnc::operator(&plane)
            .args(&["--once"])
            .output()
            .await
            .expect_code(1)
            .stderr
            .contains("not served")
    );
    running.logs("is its CRD installed").await;
    hnc::install(&plane).await;
    assert!(once(&plane).await.starts_with("0 changed"));
    running.terminate().await;
    assert_eq!(hnc::copies(&plane).await, before);
}

#[tokio::test]
async fn two_replicas_with_no_leader_converge_and_fall_silent() {
    let plane = hnc::plane().await;
    let [org, a, _, leaf] = &org(&plane).await;
    let replicas = [(); 2].map(|()| {
        hnc::operator(&plane)
            .var("RUST_LOG", "info,kube_steady=debug")
            .spawn()
    });
    gets(leaf, &["of-a", "of-org"]).await;
    org.delete::<RoleBinding>("admins").await;
    org.create::<RoleBinding>("admins", binding("another", "ann"))
        .await;
    set_parent(leaf, "b").await;
    org.patch::<Role>("of-org", role("secrets")).await;
    eventually("they converge", async || {
        hnc::operator(&plane)
            .args(&["--once", "--dry-run"])
            .output()
            .await
            .stdout
            .contains(": 0 changed")
    })
    .await;

    // Each is made to look at every copy again. A fight would go on all the while.
    let rounds = std::cell::Cell::new(0);
    eventually("a whole round passes with no write but ours", async || {
        let (writes, round) = (
            hnc::writes_served(&plane).await,
            format!("round-{}", rounds.replace(rounds.get() + 1)),
        );
        for namespace in [a, leaf] {
            let touch = Patch::Merge(json!({"metadata": {"labels": {"round": round}}}));
            hnc::configurations(namespace)
                .patch("hierarchy", &Default::default(), &touch)
                .await
                .unwrap();
        }
        leaf.create::<Role>(&round, json!({})).await;
        for replica in &replicas {
            replica.logs(&format!("scope=leaf/{round}")).await;
        }
        hnc::writes_served(&plane).await == writes + 1
    })
    .await;
    assert!(rounds.get() <= 3);
}

#[tokio::test]
async fn nothing_is_copied_until_the_labels_that_tell_a_vanished_parent_are_set() {
    let plane = hnc::plane().await;
    let [.., leaf] = org(&plane).await;
    let rights = [
        kube_steady::Access::new("*", "*", ["get", "list", "watch"]),
        kube_steady::Access::new("rbac.authorization.k8s.io", "*", ["*"]),
    ];
    let account = plane.account(rights).await.unwrap();
    let unlabelled = hnc::operator(&plane)
        .kubeconfig(account.kubeconfig())
        .args(&["--once"]);
    assert!(
        unlabelled
            .output()
            .await
            .expect_code(1)
            .stderr
            .contains("label a namespace")
    );
    assert!(roles(&leaf).await.is_empty());
}

#[tokio::test]
async fn a_platforms_own_bindings_get_no_new_copies_and_keep_those_that_they_have() {
    let plane = hnc::plane().await;
    let org = &Cluster::named(&plane, "org").await;
    let old = &child(org, "old").await;
    let sources = [
        (
            "openshift",
            json!({"annotations": {"openshift.io/description": "Pulls images"}}),
        ),
        (
            "rancher",
            json!({"labels": {"cattle.io/creator": "norman"}}),
        ),
        ("users", json!({"labels": {"cattle.io/creator": "ann"}})),
    ];
    for (name, _) in &sources {
        org.create::<RoleBinding>(name, binding("r", "ann")).await;
    }
    once(&plane).await;
    for (name, metadata) in &sources {
        org.patch::<RoleBinding>(name, json!({"metadata": metadata}))
            .await;
    }
    let new = &child(org, "new").await;
    let bindings = async |namespace: &Cluster<'_>| -> Vec<String> {
        let all = namespace.list::<RoleBinding>().await;
        all.iter().map(|it| it.name_any()).collect()
    };

    let report = once(&plane).await;
    assert_eq!(bindings(new).await, ["users"]);
    assert_eq!(bindings(old).await, ["openshift", "rancher", "users"]);
    assert!(report.contains("cannot_tell old/openshift"), "{report}");
    assert!(report.contains("cannot_tell old/rancher"), "{report}");

    // A kept copy still goes with its source, and when its namespace leaves the tree.
    org.delete::<RoleBinding>("rancher").await;
    once(&plane).await;
    assert_eq!(bindings(old).await, ["openshift", "users"]);
    set_parent(old, "").await;
    once(&plane).await;
    assert_eq!(bindings(old).await, [""; 0]);
}

#[tokio::test]
async fn a_start_beside_unrelated_roles_reads_none_of_them() {
    const ROLES: usize = 200;
    let plane = hnc::plane().await;
    let unrelated = Cluster::named(&plane, "unrelated").await;
    support::each(0..ROLES, async |n| {
        unrelated.create::<Role>(&format!("r{n}"), json!({})).await
    })
    .await;
    // The API server reads its own bootstrap Roles, and is done with that once it is ready.
    let before = hnc::role_reads_served(&plane).await;
    let running = hnc::operator(&plane)
        .var("RUST_LOG", "info,kube_steady=debug")
        .spawn();
    eventually("it has reconciled each Role", async || {
        let log = running.0.log();
        (0..ROLES).all(|n| log.contains(&format!("scope=unrelated/r{n} ")))
    })
    .await;
    assert_eq!(hnc::role_reads_served(&plane).await - before, 0);
}

#[tokio::test]
async fn an_external_root_keeps_its_tree_labels_and_passes_them_on() {
    let plane = hnc::plane().await;
    let [org, a, ..] = org(&plane).await;
    let external = json!({"metadata": {"annotations": {"hnc.x-k8s.io/managed-by": "portal"}, "labels": {"company.tree.hnc.x-k8s.io/depth": "1"}}});
    let namespaces: Api<k8s_openapi::api::core::v1::Namespace> = Api::all(org.client.clone());
    namespaces
        .patch("org", &Default::default(), &Patch::Merge(external))
        .await
        .unwrap();
    eventually("the Role is copied", async || {
        once(&plane).await;
        a.get::<Role>("of-org").await.is_some()
    })
    .await;
    assert_eq!(tree_labels(&org).await, ["company=1", "org=0"]);
    assert_eq!(tree_labels(&a).await, ["a=0", "company=2", "org=1"]);
}
