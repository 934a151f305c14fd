//! A dry run changes nothing, however a piece was wired.

use std::sync::Arc;

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::{
    Api,
    api::{DeleteParams, Patch, PatchParams},
};
use kube_steady::{
    Cache, Driver,
    pods::{PodRef, Pods},
    testing::MemoryTokens,
    tokens::{TokenReaper, TokenStore},
    write::{Cleanup, Finalizer},
};

use super::*;

fn dry_operator(cluster: &Cluster<'_>) -> Operator {
    Operator::builder(cluster.client.clone(), NAME)
        .dry_run(true)
        .build()
}

#[tokio::test]
async fn pieces_that_are_given_only_the_client_or_the_gate_change_nothing() {
    let from = Cluster::shared().await;
    let to = from.sibling().await;
    from.config_map("a", json!({})).await;
    let operator = dry_operator(&from);

    for (client, gate) in [
        (from.client.clone(), Some(operator.gate())),
        (operator.client(), None),
    ] {
        let tokens = MemoryTokens::default();
        tokens.issue(PodRef::new(&from.ns, "gone").ok());
        let pods = Pods::builder(client.clone()).namespaces([&from.ns]).start();
        let reaper = TokenReaper::new(&tokens, pods)
            .grace(Default::default())
            .trust_cluster(true);
        let report = reaper
            .gate(gate.clone().unwrap_or_default())
            .sweep()
            .await
            .unwrap();
        assert_eq!(tokens.list().await.unwrap().len(), 1);
        assert!(
            report.is_dry_run() && report.count(Reason::Removed) == 1,
            "{report}"
        );

        let cache = Cache::<ConfigMap>::builder(client).namespaces([&from.ns, &to.ns]);
        let propagator = Propagator::new(cache, NAME, Between::new(&from, &to));
        let report = propagator
            .gate(gate.unwrap_or_default())
            .sweep()
            .await
            .unwrap();
        assert_eq!(to.get::<ConfigMap>("a").await, None);
        assert!(
            report.is_dry_run() && report.count(Reason::Created) == 1,
            "{report}"
        );
    }
}

#[tokio::test]
async fn every_verb_of_the_users_own_is_only_validated() {
    let cluster = Cluster::shared().await;
    let map = cluster.config_map("a", json!({"k": "v"})).await;
    cluster.pod("p").await;
    let template =
        json!({"metadata": {"labels": {"a": "b"}}, "spec": support::cluster::pod_spec(json!({}))});
    let spec = json!({"selector": {"matchLabels": {"a": "b"}}, "template": template});
    cluster
        .create::<Deployment>("d", json!({"spec": spec}))
        .await;
    let everything = async || {
        json!([
            cluster.list::<ConfigMap>().await,
            cluster.list::<Pod>().await,
            cluster.list::<Deployment>().await
        ])
    };
    let before = everything().await;

    let ours = Cluster {
        client: dry_operator(&cluster).client(),
        ..cluster.clone()
    };
    let (maps, pods): (Api<ConfigMap>, Api<Pod>) = (ours.api(), ours.api());
    let edit = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"k": "changed"}});
    ours.config_map("b", json!({})).await;
    let replacement = ConfigMap { data: None, ..map };
    maps.replace("a", &Default::default(), &replacement)
        .await
        .unwrap();
    for patch in [Patch::Merge(&edit), Patch::Strategic(&edit)] {
        let answer = maps.patch("a", &Default::default(), &patch).await.unwrap();
        assert_eq!(answer.data.unwrap()["k"], "changed");
    }
    maps.patch("a", &PatchParams::apply("me").force(), &Patch::Apply(&edit))
        .await
        .unwrap();
    ours.set_pod_status("p", json!({"phase": "Failed"}))
        .await
        .unwrap();
    let scale = Patch::Merge(json!({"spec": {"replicas": 7}}));
    ours.api::<Deployment>()
        .patch_scale("d", &Default::default(), &scale)
        .await
        .unwrap();
    pods.evict("p", &Default::default()).await.unwrap();
    for options in [DeleteParams::default(), DeleteParams::foreground()] {
        maps.delete("a", &options).await.unwrap();
        maps.delete_collection(&options, &Default::default())
            .await
            .unwrap();
    }
    let bare = http::Request::delete(format!("{}/a", maps.resource_url())).body(Vec::new());
    ours.client.request_text(bare.unwrap()).await.unwrap();
    assert_eq!(everything().await, before);
}

#[tokio::test]
async fn what_cannot_be_a_dry_run_is_not_sent() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let client = Operator::builder(client, NAME)
        .dry_run(true)
        .build()
        .client();
    for (method, subresource) in [
        ("POST", "exec"),
        ("GET", "exec"),
        ("GET", "attach"),
        ("GET", "portforward"),
        ("POST", "proxy/reset"),
        ("POST", "token"),
    ] {
        let path = format!("/api/v1/namespaces/{}/pods/p/{subresource}", cluster.ns);
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .body(Vec::new());
        let error = client.request_text(request.unwrap()).await.unwrap_err();
        assert!(error.to_string().contains("this is a dry run"), "{error}");
    }
    assert_eq!(faults.requests(), []);
}

#[tokio::test]
async fn a_finalizers_cleanup_does_not_run() {
    let cluster = Cluster::shared().await;
    cluster
        .create::<ConfigMap>("a", json!({"metadata": {"finalizers": ["steady.test/f"]}}))
        .await;
    cluster.delete::<ConfigMap>("a").await;
    let terminating = Arc::new(cluster.get::<ConfigMap>("a").await.unwrap());
    let operator = dry_operator(&cluster);
    for finalizer in [
        operator.finalizer("steady.test/f"),
        Finalizer::new(operator.client(), "steady.test/f"),
    ] {
        let cleanup = async |_| -> Result<Cleanup> { panic!("the cleanup ran") };
        let report = finalizer
            .reconcile(&terminating, async |_| Ok(Report::default()), cleanup)
            .await
            .unwrap();
        assert!(report.is_dry_run() && report.changed() == 1, "{report}");
    }
}

#[tokio::test]
async fn a_reconcile_can_ask_and_its_own_pieces_take_part() {
    let cluster = Cluster::shared().await;
    let operator = dry_operator(&cluster);
    assert!(operator.is_dry_run() && !kube_steady::scope::is_dry_run());
    let (tell, mut told) = tokio::sync::mpsc::unbounded_channel();
    let reconcile =
        async |(), context: Arc<(Cluster<'static>, tokio::sync::mpsc::UnboundedSender<_>)>| {
            // This writer knows nothing of the operator.
            let writer = kube_steady::write::Writer::<ConfigMap>::new(context.0.client.clone());
            writer
                .create(&context.0.object("a", json!({})))
                .await?
                .into_result()?;
            let spawned = tokio::spawn(kube_steady::scope::carry(async {
                kube_steady::scope::is_dry_run()
            }));
            context.1.send(spawned.await.unwrap()).unwrap();
            Ok::<_, Error>(Action::await_change())
        };
    operator.drive(
        Driver::for_keys(futures::stream::iter([()])),
        reconcile,
        Arc::new((cluster.clone(), tell)),
    );
    let guarded = kube_steady::gate::guarded(&operator.gate(), async { panic!("it ran") }).await;
    assert_eq!(guarded.unwrap_err().kind(), ErrorKind::Halted);
    soon(operator.run_until(async { assert_eq!(told.recv().await, Some(true)) }))
        .await
        .unwrap();
    assert_eq!(cluster.get::<ConfigMap>("a").await, None);
}

#[tokio::test]
async fn a_finalizers_apply_is_told_of_the_dry_run_outside_a_driver_too() {
    let cluster = Cluster::shared().await;
    let object = Arc::new(cluster.config_map("a", json!({})).await);
    let own = Finalizer::new(cluster.client.clone(), "steady.test/f").dry_run(true);
    for finalizer in [dry_operator(&cluster).finalizer("steady.test/f"), own] {
        let apply = async |_| Ok::<_, Error>(Report::new(kube_steady::scope::is_dry_run()));
        let mut is_told = false;
        let noted = async |object| apply(object).await.inspect(|it| is_told = it.is_dry_run());
        drop(
            finalizer
                .reconcile(&object, noted, async |_| Ok(Cleanup::Done))
                .await
                .unwrap(),
        );
        assert!(is_told);
    }
}
