//! Missing rights, bad credentials, missing CRDs, and a server that lies as it starts.

use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Pod, ServiceAccount},
};
use kube::{
    Api,
    api::GroupVersionKind,
    runtime::{WatchStreamExt, reflector, watcher},
};
use kube_steady::{
    ErrorKind,
    leadership::Leadership,
    pods::{PodInventory, Pods},
    preflight,
    testing::{ControlPlane, Fault, Faults, MemoryTokens},
    tokens::TokenReaper,
};
use serde_json::json;

use super::*;
use support::{
    cluster::{all_but_one, crd, delete_crd},
    programs::kubectl_apply,
    soon, unique,
};

#[tokio::test]
async fn a_missing_right_fails_at_once_and_its_fix_heals_the_cache() {
    let cluster = Cluster::shared().await;
    let (account, faults) = (cluster.account::<ConfigMap>(&[]).await, Faults::new());
    let cache = maps(faults.client(account.client().unwrap()), &cluster).start();
    let (first, second) =
        soon(async { tokio::join!(cache.ready(Duration::MAX), cache.ready(Duration::MAX)) }).await;
    let error = first.unwrap_err();
    let expected = format!(
        "cannot list configmaps in namespace {:?}: forbidden for {}",
        cluster.ns,
        account.user()
    );
    assert_eq!(
        (error.kind(), error.message()),
        (ErrorKind::Forbidden, &*expected)
    );
    assert_eq!(second.unwrap_err().message(), expected);
    assert_eq!(
        cache.get(&cluster.reference("a")).unwrap_err().message(),
        expected
    );
    assert_eq!(error.missing_access(), cache.required_access());
    let sent: Vec<String> = faults
        .requests()
        .iter()
        .map(|it| it.resource().into())
        .collect();
    assert_eq!(sent[..3], ["configmaps", "/readyz", "configmaps"]);

    kubectl_apply(cluster.kubeconfig(), &error.fix().unwrap().to_string()).await;
    reaches(&cache, State::Ready).await;
    assert!(cache.get(&cluster.reference("a")).unwrap().is_none());
}

#[tokio::test]
async fn without_watch_a_reflector_is_ready_and_frozen_and_the_cache_fails() {
    let cluster = Cluster::shared().await;
    let (account, faults) = (cluster.account::<ConfigMap>(&["list"]).await, Faults::new());
    let (store, writer) = reflector::store();
    let api: Api<ConfigMap> = Api::namespaced(account.client().unwrap(), &cluster.ns);
    watcher(api, Default::default())
        .reflect(writer)
        .take(2)
        .for_each(async |_| {})
        .await;
    store.wait_until_ready().await.unwrap();

    let cache = maps(faults.client(account.client().unwrap()), &cluster).start();
    assert!(
        cache
            .ready(LONG)
            .await
            .unwrap_err()
            .message()
            .starts_with("cannot watch configmaps")
    );
    let count = |verb| {
        faults
            .requests()
            .iter()
            .filter(|it| it.is(verb, "configmaps"))
            .count()
    };
    eventually("it has tried again", async || count("watch") >= 6).await;
    assert_eq!(count("list"), 1, "it does not list again and again");

    cluster.config_map("meanwhile", json!({})).await;
    account
        .grant([cluster.access::<ConfigMap>(&["watch"])])
        .await
        .unwrap();
    let mut states = cache.states();
    while soon(states.next()).await.unwrap().state() != State::Ready {}
    assert_eq!(names(cache.list()), ["meanwhile"], "ready means caught up");
}

#[tokio::test]
async fn required_access_is_exact() {
    let cluster = Cluster::shared().await;
    let access = maps(cluster.client.clone(), &cluster)
        .start()
        .required_access();
    assert!(
        access.iter().all(|it| it.namespace().is_some()),
        "a namespaced scope needs only Roles"
    );
    synced(maps(
        cluster
            .plane
            .account(access.clone())
            .await
            .unwrap()
            .client()
            .unwrap(),
        &cluster,
    ))
    .await;
    // Only the confirmation of a read needs `get`.
    for (left_out, rest) in all_but_one(&access)
        .into_iter()
        .filter(|(it, _)| it.verbs().ne(["get"]))
    {
        let cache = maps(
            cluster.plane.account(rest).await.unwrap().client().unwrap(),
            &cluster,
        )
        .start();
        assert!(
            cache
                .ready(LONG)
                .await
                .unwrap_err()
                .message()
                .starts_with(&format!("cannot {left_out}"))
        );
    }
}

#[tokio::test]
async fn one_forbidden_namespace_fails_only_its_own_reads_and_the_gate() {
    let (allowed, forbidden) = (Cluster::shared().await, Cluster::shared().await);
    let account = allowed.account::<ConfigMap>(&["list", "watch"]).await;
    let cache = cache_of::<ConfigMap>(account.client().unwrap())
        .namespaces([&allowed.ns, &forbidden.ns])
        .start();
    let error = cache.ready(LONG).await.unwrap_err();
    assert_eq!(
        error.missing_access(),
        [forbidden.access::<ConfigMap>(&["get", "list", "watch"])]
    );

    allowed.config_map("a", json!({})).await;
    eventually("the other goes on", async || {
        cache
            .get(&allowed.reference("a"))
            .is_ok_and(|it| it.is_some())
    })
    .await;
    assert_eq!(
        cache.get(&forbidden.reference("a")).unwrap_err().kind(),
        ErrorKind::Forbidden
    );
    assert_eq!(cache.list().unwrap_err().kind(), ErrorKind::Forbidden);
    assert_eq!(
        [&allowed, &forbidden].map(|it| cache.readiness_in(&it.ns).state()),
        [State::Ready, State::Failed]
    );

    cache.set_namespaces([&allowed.ns]).unwrap();
    assert_eq!(cache.store().len(), 1);
    cache.readiness().check().unwrap();
}

#[tokio::test]
async fn revoked_rights_and_a_recreated_account_fail_at_the_next_watch_and_heal() {
    let cluster = Cluster::shared().await;
    let account = cluster.account::<ConfigMap>(&["list", "watch"]).await;
    let cache = synced(maps(account.client().unwrap(), &cluster).timeouts(brisk())).await;
    account.revoke().await.unwrap();
    assert_eq!(failure(&cache).await.kind(), ErrorKind::Forbidden);
    account.grant(cache.required_access()).await.unwrap();
    reaches(&cache, State::Ready).await;

    // As in a pod, the token can be replaced under a running client.
    let home = Cluster {
        ns: "default".into(),
        ..cluster.clone()
    };
    let (user, token) = (
        account.user(),
        std::sync::Arc::new(parking_lot::Mutex::new(String::new())),
    );
    let name = user.rsplit(':').next().unwrap();
    let issue = async || {
        let issued = home
            .api::<ServiceAccount>()
            .create_token_request(name, &Default::default(), &Default::default())
            .await;
        *token.lock() = json!(issued.unwrap())["status"]["token"]
            .as_str()
            .unwrap()
            .into();
    };
    issue().await;
    let mut config =
        kube::Config::try_from(kube::config::Kubeconfig::read_from(account.kubeconfig()).unwrap())
            .unwrap();
    config.auth_info = Default::default();
    let current = token.clone();
    let bearer =
        tower::util::MapRequestLayer::new(move |mut request: http::Request<kube::client::Body>| {
            request.headers_mut().insert(
                "authorization",
                format!("Bearer {}", current.lock()).parse().unwrap(),
            );
            request
        });
    let client = kube::client::ClientBuilder::try_from(config)
        .unwrap()
        .with_layer(&bearer)
        .build();
    let cache = synced(maps(client, &cluster).timeouts(brisk())).await;
    home.delete::<ServiceAccount>(name).await;
    home.create::<ServiceAccount>(name, json!({})).await;
    assert_eq!(failure(&cache).await.kind(), ErrorKind::Unauthenticated);
    issue().await;
    reaches(&cache, State::Ready).await;
}

#[tokio::test]
async fn a_refusal_is_doubted_while_readyz_fails_but_not_for_ever() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let starting = faults.inject(Fault::Forbidden, |_| true);
    let cache = maps(client.clone(), &cluster).start();
    eventually("the status shows the refusal", async || {
        cache.readiness().cause().is_some()
    })
    .await;
    let readiness = cache.readiness();
    assert!(
        readiness.state() == State::Syncing
            && readiness.to_string().contains("forbidden for injected"),
        "{readiness}"
    );
    drop(starting);
    cache.ready(LONG).await.unwrap();

    let impatient = || {
        maps(client.clone(), &cluster)
            .timeouts(Timeouts::default().request(Duration::from_secs(2)))
            .start()
    };
    let loading = faults.inject(
        Fault::respond(500, "[+]ping ok\n[-]informer-sync failed: reason withheld"),
        |it| it.resource() == "/readyz",
    );
    let _hardened = faults.inject(Fault::Forbidden, |_| true);
    let cache = impatient();
    eventually("a try has ended", async || {
        cache.readiness().to_string().contains("is starting")
    })
    .await;
    assert_eq!(cache.readiness().state(), State::Syncing);
    drop(loading);
    assert_eq!(
        impatient().ready(LONG).await.unwrap_err().kind(),
        ErrorKind::Forbidden
    );
}

#[tokio::test]
async fn a_restarting_api_server_is_never_a_fatal_error() {
    let plane = ControlPlane::start().await.unwrap();
    let cluster = Cluster::on(&plane).await;
    // The server lies until it has loaded every Role, so large ones make it lie for longer.
    let rule = json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]});
    for n in 0..20 {
        cluster
            .create::<k8s_openapi::api::rbac::v1::Role>(
                &format!("large-{n}"),
                json!({"rules": vec![&rule; 5000]}),
            )
            .await;
    }
    let access = [
        cluster.access::<ConfigMap>(&["list", "watch"]),
        cluster.access::<Pod>(&["get", "list", "watch"]),
        cluster.access::<Lease>(&["get", "create", "update"]),
    ];
    let client = plane
        .account(access.clone())
        .await
        .unwrap()
        .client()
        .unwrap();
    let running = synced(maps(client.clone(), &cluster)).await;
    let campaign = || Leadership::builder(client.clone(), &cluster.ns, unique("lease")).start();
    let reaper = || {
        TokenReaper::new(
            MemoryTokens::default(),
            Pods::builder(client.clone())
                .namespaces([&cluster.ns])
                .start(),
        )
    };
    let (pods, absent) = (
        Pods::builder(client.clone())
            .namespaces([&cluster.ns])
            .start(),
        kube_steady::pods::PodRef::new(&cluster.ns, "x").unwrap(),
    );

    let (lies, fatal) = (std::cell::Cell::new(0), std::cell::RefCell::new(Vec::new()));
    let answered = std::cell::Cell::new(0);
    let note = |result: kube_steady::Result<()>| {
        fatal
            .borrow_mut()
            .extend(result.err().filter(Error::is_fatal))
    };
    let every_50_ms =
        || futures::stream::repeat(()).then(|()| tokio::time::sleep(Duration::from_millis(50)));
    let newcomers = every_50_ms().for_each_concurrent(40, async |()| {
        let bare = Api::<ConfigMap>::namespaced(client.clone(), &cluster.ns)
            .list(&Default::default())
            .await;
        if matches!(&bare, Err(kube::Error::Api(status)) if status.code == 403) {
            lies.set(lies.get() + 1);
            let (cache, reaper, leadership) =
                (maps(client.clone(), &cluster).start(), reaper(), campaign());
            let all = tokio::join!(
                cache.ready(LONG),
                preflight(&client, access.clone()),
                reaper.sweep(),
                pods.lookup(&absent),
                leadership.ready(LONG)
            );
            [all.0, all.1, all.2.map(drop), all.3.map(drop), all.4]
                .into_iter()
                .for_each(note);
            answered.set(answered.get() + 1);
        }
    });
    let observer = running.states().for_each(async |it| note(it.check()));
    let restarts = async {
        for _ in 0..10 {
            plane.restart().await.unwrap();
            reaches(&running, State::Ready).await;
            if lies.get() > 0 {
                return eventually("every newcomer has its answers", async || answered == lies)
                    .await;
            }
        }
    };
    tokio::select! { () = restarts => {}, () = newcomers => {}, () = observer => {} }
    assert!(
        lies.get() > 0,
        "the server never lied, so this proved nothing"
    );
    assert!(fatal.borrow().is_empty(), "{:?}", fatal.borrow());
}

#[tokio::test]
async fn a_crd_that_comes_and_goes_is_never_ready_and_empty() {
    let cluster = Cluster::shared().await;
    let group = format!("{}.example.test", unique("g"));
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(&group, "v1", "Widget"));
    let start = |kind: &ApiResource| dynamic_cache(cluster.client.clone(), kind.clone()).start();
    let cache = start(&kind);
    assert_eq!(
        cache.ready(LONG).await.unwrap_err().kind(),
        ErrorKind::NotServed
    );

    cluster
        .plane
        .apply(&crd(&group, "v1", "Widget"))
        .await
        .unwrap();
    let unknown = ApiResource {
        plural: "gadgets".into(),
        ..kind.clone()
    };
    assert_eq!(
        start(&unknown).ready(LONG).await.unwrap_err().kind(),
        ErrorKind::NotServed
    );
    let api: Api<DynamicObject> = Api::namespaced_with(cluster.client.clone(), &cluster.ns, &kind);
    api.create(&Default::default(), &DynamicObject::new("a", &kind))
        .await
        .unwrap();
    holds(&cache, &["a"]).await;
    api.delete("a", &Default::default()).await.unwrap();
    holds(&cache, &[]).await;
    api.create(&Default::default(), &DynamicObject::new("b", &kind))
        .await
        .unwrap();
    holds(&cache, &["b"]).await;

    let mut changes = cache.changes();
    drain(&mut changes);
    delete_crd(&cluster.client, &format!("widgets.{group}")).await;
    tokio::select! {
        _ = changes.next() => assert!(cache.list().is_err(), "ready and empty"),
        error = failure(&cache) => assert_eq!(error.kind(), ErrorKind::NotServed),
    }
    eventually("the API is gone", async || {
        assert_eq!(cache.list().unwrap_err().kind(), ErrorKind::NotServed);
        cache.readiness().to_string().contains("404")
    })
    .await;
}

#[tokio::test]
async fn nor_is_one_whose_last_delete_arrives_after_the_crd_has_gone() {
    let (cluster, group) = (
        Cluster::shared().await,
        format!("{}.example.test", unique("g")),
    );
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(&group, "v1", "Widget"));
    cluster
        .plane
        .apply(&crd(&group, "v1", "Widget"))
        .await
        .unwrap();
    let api: Api<DynamicObject> = Api::namespaced_with(cluster.client.clone(), &cluster.ns, &kind);
    api.create(&Default::default(), &DynamicObject::new("a", &kind))
        .await
        .unwrap();
    let (faults, client) = cluster.faulty();
    let cache = synced(dynamic_cache(client, kind)).await;

    let lag = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
    delete_crd(&cluster.client, &format!("widgets.{group}")).await;
    let path = format!("{group}/v1");
    eventually("the API is gone", async || {
        cluster
            .client
            .list_api_group_resources(&path)
            .await
            .is_err()
    })
    .await;
    drop(lag);
    assert_eq!(failure(&cache).await.kind(), ErrorKind::NotServed);
    assert_eq!(
        drain(&mut cache.changes()),
        ["a"],
        "it was empty before it failed"
    );
}

#[tokio::test]
async fn the_authorizers_own_reason_is_shown() {
    let cluster = Cluster::shared().await;
    let account = cluster.account::<ConfigMap>(&[]).await;
    let mut binding = support::hnc::binding("no-such-role", "unused");
    binding["subjects"][0]["name"] = account.user().into();
    type RoleBinding = k8s_openapi::api::rbac::v1::RoleBinding;
    cluster.create::<RoleBinding>("dangling", binding).await;
    let cache = maps(account.client().unwrap(), &cluster).start();
    eventually("the reason is shown", async || {
        cache.readiness().to_string().contains("no-such-role")
    })
    .await;
}
