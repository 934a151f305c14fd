//! Trouble in one namespace, or with one name, does not spread.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::api::Patch;
use kube_steady::Reason::*;

use super::*;
use support::each;

#[tokio::test]
async fn a_misspelt_target_is_an_error_that_stops_no_other_and_deletes_nothing() {
    let Family {
        parent,
        child,
        routes,
    } = &Family::new().await;
    let other = &parent.sibling().await;
    let third = &parent.sibling().await;
    routes.set(parent, other, Ok(Verdict::Belongs));
    routes.set(parent, third, Ok(Verdict::Belongs));
    let scope = [parent, child, other, third];
    let propagator = || start::<ConfigMap>(&parent.client, &scope, routes);
    parent.config_map("a", json!({"k": "first"})).await;
    assert_eq!(reasons(propagator().sweep().await), [Created; 3]);

    let misspelt = Cluster {
        ns: format!(" {}", third.ns),
        ..third.clone()
    };
    routes.set(parent, third, Ok(Verdict::DoesNotBelong));
    routes.set(parent, &misspelt, Ok(Verdict::Belongs));
    for call in ["sweep", "reconcile"] {
        parent
            .patch::<ConfigMap>("a", json!({"data": {"k": call}}))
            .await;
        let result = match call {
            "sweep" => propagator().sweep().await,
            _ => propagator().reconcile(&parent.ns, "a").await,
        };
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.message().contains(&misspelt.ns), "{error}");
        assert_eq!(child.data("a").await["k"], call);
        assert_eq!(other.data("a").await["k"], call);
    }
    propagator().reconcile(&third.ns, "a").await.unwrap_err();
    propagator()
        .reconcile_namespace(&third.ns)
        .await
        .unwrap_err();
    assert_eq!(
        third.data("a").await["k"],
        "first",
        "it may be the one meant"
    );
}

/// Gives a namespace a quota of no ConfigMaps. No controller runs here, so this sets its status too.
async fn forbid_config_maps(namespace: &Cluster<'_>) {
    let hard = json!({"count/configmaps": "0"});
    let spec = json!({"spec": {"hard": hard}});
    namespace.create::<ResourceQuota>("q", spec).await;
    let status = Patch::Merge(json!({"status": {"hard": hard, "used": hard}}));
    let quotas = namespace.api::<ResourceQuota>();
    quotas
        .patch_status("q", &Default::default(), &status)
        .await
        .unwrap();
}

#[tokio::test]
async fn namespaces_over_quota_give_the_same_error_and_report_on_every_pass() {
    let parent = &Cluster::shared().await;
    let full = each(0..8, async |_| parent.sibling().await).await;
    let mut scope: Vec<_> = full.iter().collect();
    let routes = Routes::from(parent, &scope);
    scope.push(parent);
    each(&full, forbid_config_maps).await;
    parent.config_map("a", json!({})).await;
    let propagator = start::<ConfigMap>(&parent.client, &scope, &routes);
    eventually("the quotas are in force", async || {
        for namespace in &full {
            drop(
                namespace
                    .api::<ConfigMap>()
                    .delete("a", &Default::default())
                    .await,
            );
        }
        let Err(error) = propagator.sweep().await else {
            return false;
        };
        error.to_string().contains("exceeded quota") && error.report().unwrap().count(Failed) == 8
    })
    .await;

    let mut conditions = BTreeSet::new();
    let mut reports = BTreeSet::new();
    for _ in 0..30 {
        let error = propagator.reconcile(&parent.ns, "a").await.unwrap_err();
        conditions.insert(error.condition("Synced", None, &[]).message);
        reports.insert(error.report().unwrap().to_string());
    }
    assert_eq!(conditions.len(), 1, "{conditions:#?}");
    assert_eq!(reports.len(), 1);
}

#[tokio::test]
async fn a_namespace_that_cannot_sync_holds_up_no_copy_between_others() {
    let Family {
        parent,
        child,
        routes,
    } = &Family::new().await;
    let sick = &parent.sibling().await;
    let (faults, client) = parent.faulty();
    let namespace = sick.ns.clone();
    let _down = faults.inject(Fault::Status(503), move |it| {
        it.namespace() == Some(&namespace)
    });
    let propagator = start::<ConfigMap>(&client, &[parent, child, sick], routes);
    // A pass that waits for the sick namespace takes 30 s.
    let promptly = async |pass: futures::future::BoxFuture<'_, Result<Report>>| {
        let limit = Duration::from_secs(25);
        tokio::time::timeout(limit, pass).await.expect("it waits")
    };

    parent.config_map("a", json!({})).await;
    let report = promptly(Box::pin(propagator.reconcile(&parent.ns, "a"))).await;
    assert_eq!(reasons(report), [Created]);
    let report = promptly(Box::pin(propagator.reconcile_namespace(&child.ns))).await;
    assert_eq!(reasons(report), []);

    // Nor does it hold up the other copies of a source that belongs there too.
    routes.set(parent, sick, Ok(Verdict::Belongs));
    parent.config_map("b", json!({})).await;
    let pass = promptly(Box::pin(propagator.reconcile(&parent.ns, "b"))).await;
    assert_eq!(pass.unwrap_err().kind(), ErrorKind::NotReady);
    assert!(child.get::<ConfigMap>("b").await.is_some());

    child.delete::<ConfigMap>("a").await;
    eventually("a sweep makes the copy again", async || {
        let error = promptly(Box::pin(propagator.sweep())).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotReady);
        child.get::<ConfigMap>("a").await.is_some()
    })
    .await;
}
