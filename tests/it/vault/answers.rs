//! What Vault's answers mean.

use support::{consul::Agent, logs::Logs};

use super::*;

#[tokio::test]
async fn a_mount_that_cannot_work_is_an_error_that_says_why() {
    let vault = VaultServer::shared().await;
    let (kubernetes, unconfigured) = (
        vault.enable("kubernetes").await,
        vault.enable("kubernetes").await,
    );
    // Vault makes no connection to this host until a pod logs in.
    let config = json!({"kubernetes_host": vault.url(), "disable_local_ca_jwt": true});
    let path = format!("auth/{kubernetes}/config");
    vault.call("POST", &path, Some(config)).await;
    for (mounts, words) in [
        (vec![&*kubernetes], "never the pod"),
        (vec![&*unconfigured], "never the pod"),
        (vec!["token"], "not a jwt mount"),
        (vec!["misspelt"], "no such mount"),
        (vec!["../sys"], "invalid auth mount"),
        (vec!["a?b"], "invalid auth mount"),
        (vec![""], "invalid auth mount"),
        (vec![], "none was given"),
    ] {
        let error = vault.client().tokens(mounts).list().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        assert!(error.message().contains(words), "{error}");
    }
}

#[tokio::test]
async fn a_missing_capability_is_forbidden_with_a_policy_that_is_enough_and_has_nothing_to_spare() {
    let cluster = Cluster::shared().await;
    let vault = VaultServer::dev().await;
    let mount = Mount::new(&vault, &[&cluster]).await;
    let orphan = [leak(&mount, &cluster, "gone").await];
    let pods = inventory(cluster.client.clone(), &cluster).await;
    let sweep_with = async |token: &str| {
        let client = Vault::builder(vault.url()).token(token).build().unwrap();
        // Nothing logs in to this server during a list.
        let store = client.tokens([&mount.name]).lookup_delay(Duration::ZERO);
        eager(store, &pods).sweep().await
    };
    for token in ["", "unknown"] {
        let error = sweep_with(token).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unauthenticated, "{error}");
    }

    let useless = vault
        .token_with(r#"path "x" { capabilities = ["read"] }"#)
        .await;
    let error = sweep_with(&useless).await.unwrap_err();
    let (_, policy) = error.message().split_once("policy:\n").unwrap();
    let page = include_str!("../../../docs/vault.md");
    assert!(
        page.contains(&policy.replace(&mount.name, "jwt")),
        "{policy}"
    );
    let mut weaker: Vec<String> = policy
        .lines()
        .map(|line| policy.replace(line, ""))
        .collect();
    weaker.push(policy.replace(r#", "sudo""#, ""));
    for weaker in weaker {
        let token = vault.token_with(&weaker).await;
        let error = sweep_with(&token).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Forbidden, "{weaker}: {error}");
        assert!(error.message().ends_with(policy), "{error}");
        assert!(!format!("{error:?}").contains(&token), "{error}");
    }
    assert_eq!(vault.surviving(&orphan).await, 1);
    let token = vault.token_with(policy).await;
    assert_eq!(sweep_with(&token).await.unwrap().changed(), 1);
}

#[tokio::test]
async fn a_standby_and_a_sealed_server_are_transient() {
    let (active, standby) = VaultServer::pair(Agent::shared().await).await;
    let token = Token::new("accessor", None);
    for (server, words) in [(&standby, "standby"), (&active, "sealed")] {
        if words == "sealed" {
            active.call("PUT", "sys/seal", None).await;
        }
        let store = server.client().tokens(["jwt"]);
        for error in [
            store.list().await.unwrap_err(),
            store.revoke(&token).await.unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
            assert!(error.message().contains(words), "{error}");
        }
    }
}

#[tokio::test]
async fn one_accessor_that_vault_cannot_read_does_not_hold_up_the_others() {
    let cluster = Cluster::shared().await;
    let vault = VaultServer::shared().await;
    let mount = Mount::new(vault, &[&cluster]).await;
    let good = mount.start_pod(&cluster, "good").await;
    let outlived = mount.start_pod(&cluster, "outlived").await;
    let damaged = mount.start_pod(&cluster, "damaged").await;
    let proxy = InFront::of(vault, move |request| {
        if request.contains(&outlived) {
            return Some((
                403,
                r#"{"errors":["1 error occurred:\n\t* permission denied\n\n"]}"#,
            ));
        }
        request
            .contains(&damaged)
            .then_some((500, r#"{"errors":["cannot decode"]}"#))
    })
    .await;

    let (logs, _capturing) = Logs::capture("warn");
    let store = proxy.client().tokens([&mount.name]);
    assert_eq!(
        store.list().await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
    let listed = store.list().await.unwrap();
    assert_eq!(listed.iter().map(Token::id).collect::<Vec<_>>(), [good]);
    assert!(logs.text().contains("cannot decode"), "{}", logs.text());
}

#[tokio::test]
async fn every_answer_maps_to_its_kind_and_quotes_no_token() {
    use ErrorKind::*;
    for (code, body, kind) in [
        (
            429,
            r#"{"errors":["rate limit quota exceeded"]}"#.into(),
            Unavailable,
        ),
        (
            412,
            r#"{"errors":["required index state not present"]}"#.into(),
            Unavailable,
        ),
        (473, String::new(), Unavailable),
        (502, "bad gateway".into(), Unavailable),
        (
            403,
            format!("<html>permission denied for X-Vault-Token: {ROOT}</html>"),
            Rejected,
        ),
        (404, "<html>no route</html>".into(), NotServed),
        (301, String::new(), NotServed),
        (200, "<html>please log in</html>".into(), Unavailable),
        (200, format!(r#"{{"auth": "{ROOT}", "data": "#), Unavailable),
    ] {
        let answer = body.clone();
        let server = stand_in(move |_| std::future::ready((code, answer.clone()))).await;
        let store = client_of(&server).tokens(["jwt"]);
        let token = Token::new("accessor", None);
        for error in [
            store.list().await.unwrap_err(),
            store.revoke(&token).await.unwrap_err(),
        ] {
            assert_eq!(error.kind(), kind, "{code} {body}: {error:?}");
            assert!(!format!("{error:?} {store:?}").contains(ROOT), "{error:?}");
        }
    }
}
