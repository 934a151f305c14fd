//! Which tokens the store lists, what a list costs, and the example `vault_tokens`.

use kube_steady::{pods::PodRef, testing::Sandbox};
use support::{consul::jwt, each, eventually, logs::Logs};

use super::*;

#[tokio::test]
async fn only_the_tokens_of_gone_pods_that_the_named_mount_issued_are_revoked() {
    let cluster = Cluster::shared().await;
    let vault = VaultServer::shared().await;
    let mount = Mount::new(vault, &[&cluster]).await;
    let other_mount = Mount::new(vault, &[&cluster]).await;
    let mut gone = vec![leak(&mount, &cluster, "gone").await];
    gone.push(leak(&mount, &cluster, "web-0").await);
    let meta = json!({"namespace": cluster.ns, "pod_name": "gone", "pod_uid": ""});
    let forged = vault.call("POST", "auth/token/create", Some(json!({"meta": meta})));
    let kept = [
        mount.start_pod(&cluster, "web-0").await,
        leak(&other_mount, &cluster, "elsewhere").await,
        forged.await["auth"]["accessor"].as_str().unwrap().into(),
    ];

    let store = vault.client().tokens([format!("{}/", mount.name)]);
    let reaper = eager(&store, inventory(cluster.client.clone(), &cluster).await);
    let report = reaper.sweep().await.unwrap();
    assert_eq!((report.changed(), report.count(Reason::Current)), (2, 1));
    assert_eq!(vault.surviving(&gone).await, 0);
    assert_eq!(vault.surviving(&kept).await, 3);
    store.revoke(&Token::new(&gone[0], None)).await.unwrap();
}

#[tokio::test]
async fn the_names_of_the_metadata_can_be_changed_and_a_mismatch_is_a_warning() {
    let cluster = Cluster::shared().await;
    let mount = Mount::new(VaultServer::shared().await, &[&cluster]).await;
    mount.map_claims(["ns", "pod", "uid"]).await;
    let (pod, jwt) = pod_with_jwt(&cluster, "web").await;
    let (accessor, _) = mount.login(&jwt).await;

    let (logs, _capturing) = Logs::capture("warn");
    let store = mount.store();
    let renamed = store.clone().metadata_names("ns", "pod", "uid");
    let (by_default, renamed) = tokio::join!(store.list(), renamed.list());
    assert_eq!(by_default.unwrap(), [Token::new(&accessor, None)]);
    assert_eq!(renamed.unwrap(), [Token::new(&accessor, Some(pod))]);
    assert_eq!(logs.text().matches("claim_mappings").count(), 1);
}

#[tokio::test]
async fn each_accessor_is_looked_up_once_and_forgotten_when_it_goes() {
    let cluster = Cluster::shared().await;
    let vault = VaultServer::dev().await;
    let mount = Mount::new(&vault, &[&cluster]).await;
    let (_, jwt) = pod_with_jwt(&cluster, "web").await;
    let tokens = each(0..50, async |_| mount.login(&jwt).await.0).await;
    let hidden = Arc::new(Mutex::new(false));
    let is_hidden = hidden.clone();
    let proxy = InFront::of(&vault, move |request| {
        let hides = *is_hidden.lock() && request.contains("/accessors");
        hides.then_some((404, r#"{"errors":[]}"#))
    })
    .await;
    // Nothing logs in to this server during a list.
    let store = proxy
        .client()
        .tokens([&mount.name])
        .lookup_delay(Duration::ZERO);
    let reaper = eager(&store, inventory(cluster.client.clone(), &cluster).await);
    let lookups = || {
        proxy
            .take()
            .iter()
            .filter(|it| it.contains("lookup"))
            .count()
    };

    // The root token is looked up too.
    let (first, overlapping) = tokio::join!(reaper.sweep(), store.list());
    assert_eq!(first.unwrap().count(Reason::Current), 50);
    assert_eq!((overlapping.unwrap().len(), lookups()), (50, 51));
    assert_eq!(reaper.sweep().await.unwrap().count(Reason::Current), 50);
    assert_eq!(proxy.take(), ["/v1/auth/token/accessors?list=true "]);

    mount.login(&jwt).await;
    store.revoke(&Token::new(&tokens[0], None)).await.unwrap();
    assert_eq!((store.list().await.unwrap().len(), lookups()), (50, 1));

    // What a list leaves out is forgotten, so it would have to be looked up again.
    *hidden.lock() = true;
    assert_eq!(store.list().await.unwrap(), []);
    *hidden.lock() = false;
    assert_eq!((store.list().await.unwrap().len(), lookups()), (50, 51));
}

#[tokio::test]
async fn a_list_destroys_no_token_of_a_login_in_progress() {
    let cluster = Cluster::shared().await;
    // The race needs storage that takes a moment to write to.
    let vault = VaultServer::on_disk().await;
    let mount = Mount::new(&vault, &[&cluster]).await;
    let (_, jwt) = pod_with_jwt(&cluster, "web").await;

    let store = mount.store();
    let is_done = std::cell::Cell::new(false);
    let logins = async {
        let mut tokens = Vec::new();
        for _ in 0..100 {
            tokens.push(mount.login(&jwt).await);
        }
        is_done.set(true);
        tokens
    };
    let lists = async {
        while !is_done.get() {
            store.list().await.unwrap();
        }
    };
    let (tokens, ()) = tokio::join!(logins, lists);
    for (_, secret) in &tokens {
        let own = vault.send("GET", "auth/token/lookup-self", secret, None);
        assert_eq!(own.await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn the_store_conforms() {
    let cluster = Cluster::shared().await;
    let vault = VaultServer::shared().await;
    let mount = Mount::new(vault, &[&cluster]).await;
    // The check picks its own pods' UIDs, which no real JWT can have, so this role maps none.
    mount.map_claims(["namespace", "pod_name", "unused"]).await;
    let default = Cluster {
        ns: "default".into(),
        ..cluster
    };
    let issue = async |pod: PodRef| {
        let real = match default.uid::<Pod>(pod.name()).await {
            Some(uid) => jwt(&default, Some(&pod.with_uid(uid))).await,
            None => pod_with_jwt(&default, pod.name()).await.1,
        };
        mount.login(&real).await.0
    };
    let checked = kube_steady::testing::check_token_store(&mount.store(), issue).await;
    checked.unwrap();
}

#[tokio::test]
async fn the_example_sweeps_and_follows_departures_with_a_token_from_a_file() {
    let cluster = Cluster::shared().await;
    let vault = VaultServer::shared().await;
    let mount = Mount::new(vault, &[&cluster]).await;
    let early = [leak(&mount, &cluster, "early").await];
    let late = [mount.start_pod(&cluster, "late").await];
    let live = [mount.start_pod(&cluster, "live").await];
    let example = mount.reaper(&cluster).args(&["--grace", "0"]);

    let dry = example.clone().args(&["--once", "--dry-run"]);
    let dry = dry.output().await.expect_code(0);
    assert!(dry.stdout.contains("dry run: 1 changed"), "{dry:?}");
    assert_eq!(vault.surviving(&early).await, 1);

    let folder = Sandbox::new().unwrap();
    let file = folder.path().join("token");
    std::fs::write(&file, "an-expired-token").unwrap();
    let example = example.var("VAULT_TOKEN_FILE", file.to_str().unwrap());
    let running = example.var("RUST_LOG", "info,kube_steady=trace").spawn();
    running.logs("the token is unknown or has expired").await;
    std::fs::write(&file, format!("{ROOT}\n")).unwrap();
    eventually("the sweep heals", async || {
        vault.surviving(&early).await == 0
    })
    .await;
    cluster.delete::<Pod>("late").await;
    eventually("the departure is seen", async || {
        vault.surviving(&late).await == 0
    })
    .await;
    running.terminate().await;
    assert_eq!(vault.surviving(&live).await, 1);
    assert!(!running.0.log().contains(ROOT));

    let rbac = support::programs::Example::new("vault_tokens").args(&["--print-rbac"]);
    let rbac = rbac.output().await.expect_code(0);
    assert!(rbac.stdout.contains(r#"resources: ["pods"]"#), "{rbac:?}");
}
