//! No `403 (ACL not found)` after a login, and no token left behind.

use std::{
    os::unix::fs::PermissionsExt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use kube_steady::{consul::Login, testing::Sandbox};

use super::*;
use support::{LONG, consul::Datacenter, eventually, programs::Example};

/// A server that the token never reaches, and how often it was asked.
async fn never_replicating(agent: &Agent) -> (Server, Arc<AtomicUsize>) {
    let asked = Arc::new(AtomicUsize::new(0));
    let counter = asked.clone();
    let intercept = move |request: &str| {
        assert!(
            !request.contains("/v1/agent/"),
            "this would poison the agent's cache"
        );
        request
            .contains("stale")
            .then(|| counter.fetch_add(1, SeqCst))
            .map(|_| (403, "ACL not found"))
    };
    (in_front_of(agent, intercept).await, asked)
}

#[tokio::test]
async fn behind_a_lagging_follower_a_plain_login_is_refused_and_ours_never_is() {
    let cluster = Cluster::shared().await;
    let datacenter = Datacenter::start().await;
    let agent = &datacenter.client;
    let jwt = jwt(&cluster, None).await;
    let mesh = Mesh::new(agent, &cluster, 8).await;

    let mut poisoned = Vec::new();
    for _ in 0..40 {
        let (_, secret) = mesh.login(&jwt, json!({})).await;
        poisoned.extend((!agent.accepts(&secret).await).then_some(secret));
    }
    let last = poisoned
        .last()
        .expect("the follower never lagged, so this proves nothing");
    let stuck = agent
        .client()
        .wait_for_token(last, Duration::from_secs(6))
        .await
        .unwrap_err();
    assert_eq!(stuck.kind(), ErrorKind::Timeout, "{stuck}");
    assert!(stuck.message().contains("cached a miss"), "{stuck}");

    for _ in 0..40 {
        // The TTL is 30 s: a barrier that poisoned the cache and waited that out would time out.
        let token = agent
            .client()
            .login(Login::new(mesh.method(), &jwt).timeout(Duration::from_secs(20)))
            .await
            .unwrap();
        assert!(agent.accepts(token.expose_secret()).await);
    }
    let elsewhere = datacenter.servers[0]
        .call("PUT", "/v1/acl/token", Some(json!({})))
        .await;
    agent
        .client()
        .wait_for_token(
            elsewhere["SecretID"].as_str().unwrap(),
            Duration::from_secs(20),
        )
        .await
        .unwrap();
    assert!(agent.accepts(elsewhere["SecretID"].as_str().unwrap()).await);
}

#[tokio::test]
async fn a_real_refusal_is_fatal_and_does_not_wait_for_the_deadline() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 2).await;
    let jwt = jwt(&cluster, None).await;
    let consul = agent.client();
    let unknown = consul.wait_for_token(UNKNOWN, LONG * 2).await.unwrap_err();
    assert_eq!(unknown.kind(), ErrorKind::Unauthenticated, "{unknown}");
    assert!(unknown.message().contains("even the leader"), "{unknown}");
    assert_eq!(
        consul.wait_for_token(" ", LONG).await.unwrap_err().kind(),
        ErrorKind::Invalid
    );

    let rules = agent
        .call(
            "GET",
            &format!("/v1/acl/binding-rules?authmethod={}", mesh.methods[1]),
            None,
        )
        .await;
    agent
        .call(
            "DELETE",
            &format!("/v1/acl/binding-rule/{}", rules[0]["ID"].as_str().unwrap()),
            None,
        )
        .await;
    let forged = format!("{}AAAA", &jwt[..jwt.len() - 4]);
    for (method, jwt, kind) in [
        (&*mesh.methods[0], &*forged, ErrorKind::Unauthenticated),
        (
            &*mesh.methods[0],
            "no-jwt-at-all",
            ErrorKind::Unauthenticated,
        ),
        (&*mesh.methods[0], "\n", ErrorKind::Invalid),
        (&*mesh.methods[1], &*jwt, ErrorKind::Forbidden),
        ("misspelt", &*jwt, ErrorKind::Unauthenticated),
        ("", &*jwt, ErrorKind::Invalid),
    ] {
        let login = Login::new(method, jwt).timeout(LONG * 2);
        let shown = format!("{login:?}");
        let error = consul.login(login).await.unwrap_err();
        assert_eq!(error.kind(), kind, "{method}: {error:?}");
        assert!(
            !format!("{shown} {error:?}").contains(jwt),
            "{method}: {error:?}"
        );
    }
}

#[tokio::test]
async fn giving_up_in_any_way_leaves_no_token() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let jwt = jwt(&cluster, None).await;
    let (server, asked) = never_replicating(agent).await;
    let consul = client_of(&server);
    let login = || Login::new(mesh.method(), &jwt);
    let tokens = async || mesh.store().list().await.unwrap().len();

    let late = consul
        .login(login().timeout(Duration::from_secs(6)))
        .await
        .unwrap_err();
    assert_eq!(late.kind(), ErrorKind::Timeout, "{late}");
    assert!(late.message().contains("not replicated yet"), "{late}");
    assert_eq!(tokens().await, 0);

    consul.login(login().abort_on(async {})).await.unwrap_err();
    assert_eq!(
        tokens().await,
        0,
        "a login that was under way is heard out, and undone"
    );

    asked.store(0, SeqCst);
    tokio::select! {
        _ = consul.login(login()) => unreachable!(),
        () = eventually("it waits", async || asked.load(SeqCst) > 0) => {}
    }
    eventually("the dropped login has logged out", async || {
        tokens().await == 0
    })
    .await;
}

#[tokio::test]
async fn a_login_is_tried_again_only_if_it_cannot_have_made_a_token() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let jwt = jwt(&cluster, None).await;
    for (answer, succeeds) in [
        ((500, "No cluster leader"), true),
        ((429, ""), true),
        ((502, "bad gateway"), false),
    ] {
        let tries = AtomicUsize::new(0);
        let server = in_front_of(agent, move |it| {
            (it.contains("/login") && tries.fetch_add(1, SeqCst) == 0).then_some(answer)
        })
        .await;
        match client_of(&server)
            .login(Login::new(mesh.method(), &jwt))
            .await
        {
            Ok(token) => {
                assert!(succeeds);
                assert!(!format!("{token:?}").contains(token.expose_secret()));
                for _twice in 0..2 {
                    agent.client().logout(token.expose_secret()).await.unwrap();
                }
            }
            Err(error) => assert!(
                !succeeds && error.message().contains("may have been made"),
                "{error}"
            ),
        }
    }
    assert!(mesh.store().list().await.unwrap().is_empty());
    assert_eq!(
        agent
            .client()
            .logout(&agent.token_with("").await)
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Forbidden
    );
}

#[tokio::test]
async fn the_example_writes_a_private_file_or_nothing() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let folder = Sandbox::new().unwrap();
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let pod = cluster.pod("web").await;
    let jwt_file = folder.path().join("jwt");
    let out = folder.path().join("token");
    std::fs::write(&jwt_file, format!("{}\n", jwt(&cluster, None).await)).unwrap();
    std::fs::write(&out, "an old token").unwrap();
    let example = |address: &str, out: &std::path::Path| {
        let files = [
            "--jwt-file",
            jwt_file.to_str().unwrap(),
            "--token-file",
            out.to_str().unwrap(),
        ];
        let who = [
            "--auth-method",
            mesh.method(),
            "--pod",
            &pod.to_string(),
            "--pod-uid",
            pod.uid().unwrap(),
        ];
        Example::new("consul_login")
            .var("CONSUL_HTTP_ADDR", address)
            .args(&files)
            .args(&who)
    };

    let (stalled, asked) = never_replicating(agent).await;
    let waiting = example(&stalled.address.to_string(), &out).spawn();
    eventually("it waits for the agent", async || asked.load(SeqCst) > 0).await;
    waiting.terminate().await;
    example(&agent.address, &folder.path().join("no/such/folder"))
        .output()
        .await
        .expect_code(1);
    std::fs::create_dir(folder.path().join("a-folder")).unwrap();
    example(&agent.address, &folder.path().join("a-folder"))
        .output()
        .await
        .expect_code(1);
    assert!(mesh.store().list().await.unwrap().is_empty());
    assert_eq!(
        (
            std::fs::read_to_string(&out).unwrap(),
            std::fs::read_dir(folder.path()).unwrap().count()
        ),
        ("an old token".into(), 3)
    );

    let output = example(&agent.address, &out)
        .var("RUST_LOG", "trace")
        .output()
        .await
        .expect_code(0);
    let secret = std::fs::read_to_string(&out).unwrap();
    assert!(agent.accepts(&secret).await);
    assert!(!format!("{output:?}").contains(&secret));
    assert_eq!(
        std::fs::metadata(&out).unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert_eq!(mesh.store().list().await.unwrap()[0].pod(), Some(&pod));
}

#[tokio::test]
async fn the_barrier_asks_the_agents_own_datacenter() {
    // The real agent knows no `dc2`, so this fails if the question is sent there.
    let consul = Consul::builder(&Agent::shared().await.address)
        .datacenter("dc2")
        .build()
        .unwrap();
    consul
        .wait_for_token(ROOT, Duration::from_secs(10))
        .await
        .unwrap();
}
