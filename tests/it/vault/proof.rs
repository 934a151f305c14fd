//! Two API servers share one Vault.

use kube_steady::{Report, Result, pods::PodInventory, pods::Sighting, testing::Fault};
use serde_json::Value;
use support::{eventually, vault::public_key};

use super::*;

/// A sweep by a reaper that has just started, with only the permissions for pods.
async fn sweep(mount: &Mount, cluster: &Cluster<'_>) -> Result<Report> {
    let account = cluster.account::<Pod>(&["get", "list", "watch"]).await;
    let pods = inventory(account.client().unwrap(), cluster).await;
    eager(mount.store(), pods).sweep().await
}

async fn key_set(cluster: &Cluster<'_>) -> Value {
    let request = http::Request::get("/openid/v1/jwks").body(Vec::new());
    let text = cluster.client.request_text(request.unwrap()).await;
    serde_json::from_str(&text.unwrap()).unwrap()
}

#[tokio::test]
async fn another_clusters_mount_loses_no_token_and_our_own_is_swept_with_no_pod_left() {
    let (here, there) = two_clusters().await;
    let vault = VaultServer::shared().await;
    let ours = Mount::new(vault, &[&here]).await;
    let theirs = Mount::new(vault, &[&there]).await;
    let orphan = [leak(&ours, &here, "web").await];
    let their_token = [theirs.start_pod(&there, "web").await];

    let store = vault.client().tokens([&ours.name, &theirs.name]);
    let reaper = eager(store, inventory(here.client.clone(), &here).await);
    let error = reaper.sweep().await.unwrap_err();
    assert_eq!(vault.surviving(&their_token).await, 1);
    assert_eq!(vault.surviving(&orphan).await, 0);
    assert_eq!(error.kind(), ErrorKind::Halted, "{error}");
    assert!(error.message().contains(&theirs.name), "{error}");
}

#[tokio::test]
async fn in_a_mount_with_two_clusters_keys_a_uid_proves_only_its_own_token() {
    let (here, there) = two_clusters().await;
    let vault = VaultServer::shared().await;
    let mount = Mount::new(vault, &[&here, &there]).await;
    let kept = [
        mount.start_pod(&here, "web").await,
        mount.start_pod(&there, "web").await,
        mount.start_pod(&there, "only-there").await,
        leak(&mount, &here, "unseen").await,
    ];
    let gone = [
        mount.start_pod(&here, "evicted").await,
        mount.start_pod(&here, "watched").await,
    ];
    let status = json!({"phase": "Failed"});
    here.set_pod_status("evicted", status).await.unwrap();
    let pods = inventory(here.client.clone(), &here).await;
    here.delete::<Pod>("watched").await;
    let watched = kube_steady::pods::PodRef::new(&here.ns, "watched").unwrap();
    eventually("the pod leaves", async || {
        pods.cached(&watched) == Sighting::Departed
    })
    .await;

    let report = eager(mount.store(), pods).sweep().await.unwrap();
    assert_eq!(vault.surviving(&kept).await, 4);
    assert_eq!(vault.surviving(&gone).await, 0);
    assert_eq!(report.count(Reason::CannotTell), 3, "{report}");
    let advice = [
        &*mount.name,
        "lacks 1 of its 2 keys",
        "trust this cluster alone",
    ];
    assert!(
        advice.iter().all(|it| report.to_string().contains(it)),
        "{report}"
    );
}

#[tokio::test]
async fn with_our_keys_out_of_reach_a_uid_proves_a_mount_with_one_key_and_no_other() {
    let (here, there) = two_clusters().await;
    let vault = VaultServer::shared().await;
    let (faults, client) = here.faulty();
    let _hidden = faults.inject(Fault::Forbidden, |it| it.resource() == "/openid/v1/jwks");
    let sweep_with = async |keys: Vec<String>, name: &str| {
        let mount = Mount::new(vault, &[&here]).await;
        mount
            .configure(json!({"jwt_validation_pubkeys": keys}))
            .await;
        mount.start_pod(&here, &format!("{name}-live")).await;
        leak(&mount, &here, &format!("{name}-gone")).await;
        let pods = inventory(client.clone(), &here).await;
        eager(mount.store(), pods).sweep().await.unwrap().changed()
    };
    let one = sweep_with(vec![public_key(&here)], "one");
    let two = sweep_with(vec![public_key(&here), public_key(&there)], "two");
    assert_eq!(tokio::join!(one, two), (1, 0));
}

#[tokio::test]
async fn the_keys_behind_an_issuers_url_are_counted_and_get_no_credential() {
    let (here, there) = two_clusters().await;
    let vault = VaultServer::shared().await;
    let keys = Arc::new(Mutex::new(key_set(&here).await));
    let served = keys.clone();
    let issuer = stand_in(move |request| {
        let headers = request.headers();
        assert!(!headers.contains_key("x-vault-token") && !headers.contains_key("authorization"));
        let url = format!("http://{}", headers["host"].to_str().unwrap());
        let body = match request.uri().path() {
            "/keys" => served.lock().clone(),
            _ => json!({"issuer": url, "jwks_uri": format!("{url}/keys")}),
        };
        std::future::ready((200, body.to_string()))
    })
    .await;
    // The test clusters' JWTs name another issuer, so the pods log in before the mount is changed.
    let mount = Mount::new(vault, &[&here, &there]).await;
    mount.start_pod(&here, "live").await;
    let orphan = [leak(&mount, &here, "gone").await];
    let url = format!("http://{}", issuer.address);
    mount.configure(json!({"oidc_discovery_url": url})).await;

    let their_key = key_set(&there).await["keys"][0].take();
    keys.lock()["keys"].as_array_mut().unwrap().push(their_key);
    let report = sweep(&mount, &here).await.unwrap();
    assert_eq!(report.count(Reason::CannotTell), 1, "{report}");

    keys.lock()["keys"].as_array_mut().unwrap().pop();
    assert_eq!(sweep(&mount, &here).await.unwrap().changed(), 1);
    assert_eq!(vault.surviving(&orphan).await, 0);
}

#[tokio::test]
async fn a_mount_that_takes_its_keys_from_this_api_server_is_swept_with_no_pod_left() {
    let cluster = Cluster::shared().await;
    // Vault reads the keys with no credential, so they must be public.
    let plane = kube_steady::testing::ControlPlane::shared_with_nodes()
        .await
        .unwrap();
    let public = "{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding,
        metadata: {name: public-keys}, subjects: [{kind: Group, name: 'system:unauthenticated'}],
        roleRef: {kind: ClusterRole, name: 'system:service-account-issuer-discovery'}}";
    plane.apply(public).await.unwrap();
    let owner = Cluster::named(plane, &cluster.ns).await;
    let kubeconfig: Value =
        serde_json::from_slice(&std::fs::read(owner.kubeconfig()).unwrap()).unwrap();
    let server = &kubeconfig["clusters"][0]["cluster"];
    let ca = std::fs::read_to_string(server["certificate-authority"].as_str().unwrap()).unwrap();
    let url = format!("{}/openid/v1/jwks", server["server"].as_str().unwrap());
    let mount = Mount::new(VaultServer::shared().await, &[&owner]).await;
    // Making an account waits for the authorizer, which by then has the binding too.
    owner.account::<Pod>(&["get"]).await;
    mount
        .configure(json!({"jwks_url": url, "jwks_ca_pem": ca}))
        .await;
    leak(&mount, &owner, "gone").await;

    let error = sweep(&mount, &cluster).await.unwrap_err();
    assert!(
        error.message().contains("trusts another cluster"),
        "{error}"
    );
    assert_eq!(sweep(&mount, &owner).await.unwrap().changed(), 1);
}

#[tokio::test]
async fn an_outage_of_the_key_server_proves_nothing_whatever_its_url() {
    let (here, there) = two_clusters().await;
    let vault = VaultServer::shared().await;
    let keys = json!({"keys": [key_set(&here).await["keys"][0], key_set(&there).await["keys"][0]]});
    let code = Arc::new(Mutex::new(200));
    let answered = code.clone();
    let server = stand_in(move |_| std::future::ready((*answered.lock(), keys.to_string()))).await;
    let mount = Mount::new(vault, &[&here, &there]).await;
    mount.start_pod(&here, "ours").await;
    let theirs = [mount.start_pod(&there, "theirs").await];
    mount
        .configure(json!({"jwks_url": format!("http://{}/openid/v1/jwks", server.address)}))
        .await;
    for answer in [503, 403] {
        *code.lock() = answer;
        let outcome = sweep(&mount, &here).await;
        assert_eq!(vault.surviving(&theirs).await, 1, "{outcome:?}");
    }
}

#[tokio::test]
async fn a_mount_that_is_disabled_fails_one_sweep_and_the_others_are_swept() {
    let cluster = Cluster::shared().await;
    let vault = VaultServer::shared().await;
    let (kept, disabled) = (
        Mount::new(vault, &[&cluster]).await,
        Mount::new(vault, &[&cluster]).await,
    );
    let reaper = eager(
        vault.client().tokens([&kept.name, &disabled.name]),
        inventory(cluster.client.clone(), &cluster).await,
    );
    assert_eq!(reaper.sweep().await.unwrap().changed(), 0);
    vault
        .call("DELETE", &format!("sys/auth/{}", disabled.name), None)
        .await;
    let orphan = [leak(&kept, &cluster, "gone").await];
    assert!(
        reaper
            .sweep()
            .await
            .unwrap_err()
            .message()
            .contains(&disabled.name)
    );
    eventually("the token goes", async || {
        reaper.sweep().await.is_ok() && vault.surviving(&orphan).await == 0
    })
    .await;
}
