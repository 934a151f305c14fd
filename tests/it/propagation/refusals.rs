//! Namespaces and rights that refuse a copy.

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::api::Patch;
use kube_steady::{Reason::*, gate::Readiness, testing::MemoryGate};

use super::*;
use support::cluster::all_but_one;

#[tokio::test]
async fn a_forbidden_terminating_missing_or_full_namespace_stops_no_other() {
    let parent = &Cluster::shared().await;
    let [healthy, unlisted, read_only, terminating, full] = &[(); 5].map(|()| Cluster {
        ns: support::unique("test"),
        ..parent.clone()
    });
    for namespace in [healthy, unlisted, read_only, terminating, full] {
        parent.sibling_named(&namespace.ns).await;
    }
    parent.config_map("a", json!({})).await;
    let none = json!({"count/configmaps": "0"});
    full.create::<ResourceQuota>("q", json!({"spec": {"hard": none}}))
        .await;
    full.api::<ResourceQuota>()
        .patch_status(
            "q",
            &Default::default(),
            &Patch::Merge(json!({"status": {"hard": none, "used": none}})),
        )
        .await
        .unwrap();
    let all = ["get", "list", "watch", "create"];
    let access = [parent, healthy, terminating, full].map(|it| it.access::<ConfigMap>(&all));
    let account = parent
        .plane
        .account(
            access
                .into_iter()
                .chain([read_only.access::<ConfigMap>(&all[..3])]),
        )
        .await
        .unwrap();
    terminating.delete_namespace().await;

    let scope = [parent, healthy, unlisted, read_only, terminating, full];
    let error = start::<ConfigMap>(
        &account.client().unwrap(),
        &scope,
        &Routes::from(parent, &scope),
    )
    .sweep()
    .await
    .unwrap_err();
    let outcome = |it: &Cluster<'_>| {
        let entry = error
            .report()
            .unwrap()
            .entries()
            .iter()
            .find(|entry| entry.subject().starts_with(&it.ns))
            .unwrap();
        entry
            .error()
            .map_or(entry.reason().as_str(), |error| error.kind().as_str())
    };
    assert_eq!(
        [healthy, unlisted, read_only, terminating, full].map(outcome),
        [
            "created",
            "forbidden",
            "forbidden",
            "namespace_closed",
            "rejected"
        ]
    );
    let mut fixed: Vec<&str> = error
        .missing_access()
        .iter()
        .map(|it| it.namespace().unwrap())
        .collect();
    fixed.sort_by_key(|it| *it != unlisted.ns);
    assert_eq!(
        fixed,
        [&unlisted.ns, &read_only.ns],
        "a quota is no reason to suggest a Role"
    );
    let covers_later_needs = |it: &kube_steady::Access| it.verbs().any(|verb| verb == "delete");
    assert!(
        error.missing_access().iter().all(covers_later_needs),
        "{error}"
    );

    let missing = &Cluster {
        ns: "never-made".into(),
        ..parent.clone()
    };
    assert_eq!(
        reasons(
            start::<ConfigMap>(
                &parent.client,
                &[parent, missing],
                &Routes::from(parent, &[missing])
            )
            .sweep()
            .await
        ),
        [NamespaceClosed]
    );
}

#[tokio::test]
async fn an_admission_policy_is_no_rbac_error_and_no_reason_to_recreate() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    parent.config_map("a", json!({})).await;
    family.sweep::<ConfigMap>().await;
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["configmaps"]});
    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": child.ns}});
    for (kind, spec) in [
        (
            "ValidatingAdmissionPolicy",
            json!({"matchConstraints": {"resourceRules": [rule], "namespaceSelector": selector}, "validations": [{"expression": "false"}]}),
        ),
        (
            "ValidatingAdmissionPolicyBinding",
            json!({"policyName": child.ns, "validationActions": ["Deny"]}),
        ),
    ] {
        let object = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": child.ns}, "spec": spec});
        parent.plane.apply(&object.to_string()).await.unwrap();
    }
    eventually("the policy is in force", async || {
        child
            .api::<ConfigMap>()
            .patch("a", &Default::default(), &Patch::Merge(json!({})))
            .await
            .is_err()
    })
    .await;

    let uid = child.uid::<ConfigMap>("a").await;
    parent
        .patch::<ConfigMap>("a", json!({"data": {"k": "v"}}))
        .await;
    let error = family
        .propagator::<ConfigMap>()
        .recreate(true)
        .sweep()
        .await
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::Rejected
            && error.fix().is_none()
            && child.uid::<ConfigMap>("a").await == uid,
        "{error}"
    );
}

#[tokio::test]
async fn a_missing_escalate_or_bind_is_named_and_its_fix_works() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    parent.create::<Role>("r", hnc::role("secrets")).await;
    parent
        .create::<RoleBinding>("b", hnc::binding("r", "ann"))
        .await;
    let access = [
        family.propagator::<Role>().required_access(),
        family.propagator::<RoleBinding>().required_access(),
    ]
    .concat();
    let plain = access
        .iter()
        .flat_map(|it| it.each_verb())
        .filter(|it| !it.verbs().any(|verb| verb == "escalate" || verb == "bind"));
    let account = parent.plane.account(plain).await.unwrap();
    let client = account.client().unwrap();
    let (roles, bindings) = (
        family.through::<Role>(&client),
        family.through::<RoleBinding>(&client),
    );

    let no_role_yet = bindings.sweep().await.unwrap_err();
    assert!(
        no_role_yet.kind() == ErrorKind::Forbidden
            && no_role_yet.message().contains(r#"the verb "bind""#),
        "{no_role_yet}"
    );
    let error = roles.sweep().await.unwrap_err();
    assert_eq!(
        error.missing_access(),
        [child.access::<Role>(&[
            "create", "delete", "escalate", "get", "list", "update", "watch"
        ])],
        "{error}"
    );
    account
        .grant(error.missing_access().to_vec())
        .await
        .unwrap();
    assert_eq!(roles.sweep().await.unwrap().count(Created), 1);
    let error = bindings.sweep().await.unwrap_err();
    assert!(error.message().contains(r#"the verb "bind""#), "{error}");
    account
        .grant(error.missing_access().to_vec())
        .await
        .unwrap();
    assert_eq!(bindings.sweep().await.unwrap().count(Created), 1);
}

#[tokio::test]
async fn required_access_is_exact() {
    async fn check<K: Kind + Object>(fields: [serde_json::Value; 2]) {
        let probe = Family::new().await;
        let rights = probe
            .propagator::<K>()
            .required_access()
            .into_iter()
            .filter(|it| it.namespace() == Some(&probe.child.ns));
        let rights: Vec<_> = rights.collect();
        for (left_out, rest) in all_but_one(&rights)
            .into_iter()
            .map(|(it, rest)| (Some(it), rest))
            .chain([(None, rights.clone())])
        {
            let family @ Family { parent, child, .. } = &Family::new().await;
            let access = rest
                .iter()
                .flat_map(|it| [it.clone().within(&parent.ns), it.clone().within(&child.ns)]);
            let client = parent
                .plane
                .account(access)
                .await
                .unwrap()
                .client()
                .unwrap();
            let sweep = async || family.through::<K>(&client).sweep().await;
            parent.create::<K>("a", fields[0].clone()).await;
            parent.create::<K>("b", fields[1].clone()).await;
            let created = sweep().await;
            parent
                .patch::<K>("a", json!({"metadata": {"labels": {"x": "y"}}}))
                .await;
            parent.delete::<K>("b").await;
            match (Report::combine([created, sweep().await]), left_out) {
                (result, None) => {
                    assert_eq!(reasons(result)[..4], [Created, Created, Updated, Removed])
                }
                (result, Some(left_out)) => assert_eq!(
                    result.map(drop).map_err(|it| it.kind()),
                    Err(ErrorKind::Forbidden),
                    "without {left_out}"
                ),
            }
        }
    }
    check::<Role>([hnc::role("pods"), hnc::role("secrets")]).await;
    let mut of_a_cluster_role = hnc::binding("cluster-admin", "ann");
    of_a_cluster_role["roleRef"]["kind"] = "ClusterRole".into();
    check::<RoleBinding>([hnc::binding("r", "ann"), of_a_cluster_role]).await;
}

#[tokio::test]
async fn the_gate_is_checked_just_before_the_write() {
    let family @ Family { parent, .. } = &Family::new().await;
    parent.config_map("a", json!({})).await;
    let ((faults, client), gate) = (parent.faulty(), MemoryGate::default());
    let propagator = family.through::<ConfigMap>(&client).gate(gate.clone());
    let _deposed = faults.inject(Fault::Delay(Default::default()), move |it| {
        it.is("get", "configmaps")
            .then(|| gate.set_readiness(Readiness::standby()))
            .is_some()
    });
    for _ in 0..2 {
        assert_eq!(
            propagator.sweep().await.unwrap_err().kind(),
            ErrorKind::NotLeader
        );
    }
    assert!(faults.writes().is_empty());
}

#[tokio::test]
async fn a_rule_that_fails_for_one_namespace_stops_no_other() {
    struct Partial(Routes, String);
    #[async_trait]
    impl Rule<ConfigMap> for Partial {
        fn targets(&self, source: &ConfigMap) -> Result<Vec<String>> {
            self.0.targets(source)
        }
        async fn belongs(&self, source: &ConfigMap, namespace: &str) -> Result<Verdict> {
            self.0.belongs(source, namespace).await
        }
        fn origins(&self, namespace: &str) -> Result<Option<Vec<String>>> {
            if namespace == self.1 {
                Err(Error::new(ErrorKind::Unavailable, "on purpose"))
            } else {
                Ok(None)
            }
        }
    }
    let Family {
        parent,
        child,
        routes,
    } = Family::new().await;
    let other = parent.sibling().await;
    routes.set(&parent, &other, Ok(Verdict::Belongs));
    parent.config_map("a", json!({})).await;
    let cache =
        Cache::builder(parent.client.clone()).namespaces([&parent.ns, &child.ns, &other.ns]);
    let error = Propagator::new(cache, "test", Partial(routes, other.ns.clone()))
        .reconcile(&parent.ns, "a")
        .await
        .unwrap_err();
    assert_eq!(
        reasons(Ok(error.report().unwrap().clone())),
        [Reason::Created, Reason::Failed]
    );
}
