//! Consul as people run it: the environment, TLS and Unix sockets, on real agents.

use std::time::Duration;

use kube_steady::{Result, testing::Sandbox};

use super::*;
use support::eventually;

/// Makes a call that needs the management token.
async fn works(vars: &[(&str, &str)]) -> Result<()> {
    let store = ConsulBuilder::from_vars(
        [("CONSUL_HTTP_TOKEN", ROOT)]
            .into_iter()
            .chain(vars.iter().copied()),
    )?
    .build()?
    .tokens(["none"]);
    store
        .revoke(&kube_steady::tokens::Token::new(UNKNOWN, None))
        .await
}

/// A folder with a CA, its certificates for a server and a client, and another CA.
async fn certificates() -> Sandbox {
    let folder = Sandbox::new().unwrap();
    for args in [
        "tls ca create",
        "tls cert create -server",
        "tls cert create -cli",
        "tls ca create -domain other",
    ] {
        let process = folder.spawn("consul", args.split(' ')).unwrap();
        eventually("Consul has made a certificate", async || {
            process.status().is_some()
        })
        .await;
    }
    folder
}

/// An agent that serves HTTPS with these certificates, and the address at which it does.
async fn agent_with_tls(folder: &Sandbox, verify_clients: bool) -> (Agent, String) {
    let port = Sandbox::free_port().unwrap();
    let agent = Agent::dev(json!({
        "ca_file": folder.path().join("consul-agent-ca.pem"),
        "cert_file": folder.path().join("dc1-server-consul-0.pem"),
        "key_file": folder.path().join("dc1-server-consul-0-key.pem"),
        "verify_incoming_https": verify_clients,
        "ports": {"https": port},
    }));
    (agent.await, format!("127.0.0.1:{port}"))
}

#[tokio::test]
async fn takes_an_address_as_people_type_it() {
    let agent = Agent::shared().await;
    let address = &agent.address;
    let prefixed = in_front_of(agent, |it| {
        (!it.contains(" /mesh/consul/v1/")).then_some((404, ""))
    })
    .await;
    let by_name = address.replace("127.0.0.1", "localhost");
    for typed in [
        address.clone(),
        format!("http://{address}/"),
        format!(" {by_name}\n"),
        format!("{}/mesh/consul/", prefixed.address),
    ] {
        works(&[
            ("CONSUL_HTTP_ADDR", &typed),
            ("CONSUL_CACERT", ""),
            ("CONSUL_HTTP_SSL", ""),
        ])
        .await
        .unwrap();
    }

    for (name, value) in [
        ("CONSUL_HTTP_ADDR", "$(HOST_IP):8500"),
        ("CONSUL_HTTP_SSL", "yes"),
        ("CONSUL_HTTP_SSL_VERIFY", "no"),
        ("CONSUL_CLIENT_KEY", "alone"),
    ] {
        let error = ConsulBuilder::from_vars([(name, value)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        assert!(error.message().contains(name), "{error}");
    }
    let builder = ConsulBuilder::from_vars([
        ("CONSUL_HTTP_TOKEN", "hunter2"),
        ("CONSUL_HTTP_AUTH", "a:hunter2"),
    ])
    .unwrap();
    let debug = format!("{builder:?} {:?}", builder.clone().build().unwrap());
    assert!(debug.contains("http://127.0.0.1:8500"), "{debug}");
    assert!(!debug.contains("hunter2"), "{debug}");
}

#[tokio::test]
async fn a_token_file_wins_is_trimmed_and_may_be_rotated() {
    let agent = Agent::shared().await;
    let folder = Sandbox::new().unwrap();
    let file = folder.path().join("token");
    let vars = [
        ("CONSUL_HTTP_ADDR", &*agent.address),
        ("CONSUL_HTTP_TOKEN", ROOT),
        ("CONSUL_HTTP_TOKEN_FILE", file.to_str().unwrap()),
    ];
    let store = ConsulBuilder::from_vars(vars)
        .unwrap()
        .build()
        .unwrap()
        .tokens(["none"]);
    let token = kube_steady::tokens::Token::new(UNKNOWN, None);
    assert!(
        store
            .revoke(&token)
            .await
            .unwrap_err()
            .message()
            .contains(file.to_str().unwrap())
    );
    for (contents, expected) in [
        (format!("{UNKNOWN}\n"), Some(ErrorKind::Unauthenticated)),
        (format!("{ROOT}\n"), None),
        (format!("\u{feff}{ROOT}\r\n"), None),
        ("\n".into(), Some(ErrorKind::Invalid)),
        (format!("{ROOT}\n{ROOT}"), Some(ErrorKind::Invalid)),
    ] {
        std::fs::write(&file, &contents).unwrap();
        let result = store.revoke(&token).await;
        assert_eq!(
            result.as_ref().err().map(|it| it.kind()),
            expected,
            "{contents:?}: {result:?}"
        );
        assert!(
            !format!("{result:?}").contains(ROOT),
            "{contents:?}: {result:?}"
        );
    }
}

#[tokio::test]
async fn reaches_an_agent_over_a_unix_socket_and_ipv6() {
    let folder = Sandbox::new().unwrap();
    let socket = format!("unix://{}/consul.sock", folder.path().display());
    let agent = Agent::dev(json!({"addresses": {"http": format!("127.0.0.1 ::1 {socket}")}})).await;
    works(&[("CONSUL_HTTP_ADDR", &socket)]).await.unwrap();
    works(&[(
        "CONSUL_HTTP_ADDR",
        &agent.address.replace("127.0.0.1", "[::1]"),
    )])
    .await
    .unwrap();
    assert_eq!(
        works(&[("CONSUL_HTTP_ADDR", &format!("{socket}.none"))])
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Unavailable
    );
}

#[tokio::test]
async fn speaks_tls_with_a_private_ca_and_a_client_certificate() {
    let folder = certificates().await;
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    let (ca, cert, key, other_ca) = (
        path("consul-agent-ca.pem"),
        path("dc1-cli-consul-0.pem"),
        path("dc1-cli-consul-0-key.pem"),
        path("other-agent-ca.pem"),
    );
    let (agent, bare) = agent_with_tls(&folder, true).await;
    let url = format!("https://{bare}");
    let good = [
        ("CONSUL_HTTP_ADDR", &*url),
        ("CONSUL_CACERT", &ca),
        ("CONSUL_CLIENT_CERT", &cert),
        ("CONSUL_CLIENT_KEY", &key),
    ];
    let ca_path = path("");
    let plain = format!("https://{}", agent.address);
    use ErrorKind::*;
    for (changes, expected) in [
        (vec![], None),
        (
            vec![("CONSUL_HTTP_ADDR", &*bare), ("CONSUL_HTTP_SSL", "1")],
            None,
        ),
        (vec![("CONSUL_TLS_SERVER_NAME", "server.dc1.consul")], None),
        (
            vec![("CONSUL_TLS_SERVER_NAME", "server.dc1.consul:8501")],
            None,
        ),
        (
            vec![("CONSUL_CACERT", ""), ("CONSUL_CAPATH", &ca_path)],
            None,
        ),
        (
            vec![
                ("CONSUL_CACERT", &other_ca),
                ("CONSUL_HTTP_SSL_VERIFY", "false"),
            ],
            None,
        ),
        (vec![("CONSUL_CACERT", &other_ca)], Some(Rejected)),
        (
            vec![("CONSUL_TLS_SERVER_NAME", "server.dc2.consul")],
            Some(Rejected),
        ),
        (vec![("CONSUL_HTTP_ADDR", &plain)], Some(Rejected)),
        (vec![("CONSUL_CACERT", &key)], Some(Invalid)),
        (vec![("CONSUL_CLIENT_KEY", &cert)], Some(Invalid)),
        (vec![("CONSUL_CLIENT_CERT", &ca)], Some(Invalid)),
    ] {
        let result = works(&[&good[..], &changes].concat()).await;
        assert_eq!(
            result.as_ref().err().map(|it| it.kind()),
            expected,
            "{changes:?}: {result:?}"
        );
    }
    // The agent's alert races with its closing the connection.
    eventually("it says that a certificate is wanted", async || {
        works(&good[..2]).await.unwrap_err().kind() == Unauthenticated
    })
    .await;

    let built = Consul::builder(url)
        .ca(ca)
        .client_certificate(cert, key)
        .server_name("localhost")
        .build()
        .unwrap();
    built
        .wait_for_token(ROOT, Duration::from_secs(30))
        .await
        .unwrap();
}

#[tokio::test]
async fn asking_for_tls_wins_over_an_http_address() {
    let folder = certificates().await;
    let (agent, tls_address) = agent_with_tls(&folder, false).await;
    let ca = folder.path().join("consul-agent-ca.pem");
    let call = async |address: &str| {
        works(&[
            ("CONSUL_HTTP_ADDR", &format!("http://{address}")),
            ("CONSUL_HTTP_SSL", "true"),
            ("CONSUL_CACERT", ca.to_str().unwrap()),
        ])
        .await
    };
    let in_clear = call(&agent.address).await;
    assert_eq!(in_clear.unwrap_err().kind(), ErrorKind::Rejected);
    call(&tls_address).await.unwrap();
}

#[tokio::test]
async fn every_ca_of_a_joined_file_is_trusted() {
    let folder = certificates().await;
    let (_agent, address) = agent_with_tls(&folder, false).await;
    let read = |name: &str| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let ours = read("consul-agent-ca.pem");
    let other = read("other-agent-ca.pem");
    let file = folder.path().join("joined.pem");
    for (first, second) in [(&ours, &other), (&other, &ours)] {
        for (how, joined) in [
            ("marks", format!("\u{feff}{first}\u{feff}{second}")),
            (
                "CRLF",
                format!("\u{feff}{first}\u{feff}{second}").replace('\n', "\r\n"),
            ),
            ("no line end", format!("{}{second}", first.trim_end())),
            (
                "a mark and no line end",
                format!("{}\u{feff}{second}", first.trim_end()),
            ),
        ] {
            std::fs::write(&file, joined).unwrap();
            let result = works(&[
                ("CONSUL_HTTP_ADDR", &format!("https://{address}")),
                ("CONSUL_CACERT", file.to_str().unwrap()),
            ])
            .await;
            assert!(result.is_ok(), "{how}: {result:?}");
        }
    }
}

#[tokio::test]
async fn a_certificate_means_tls_for_a_remote_address_with_no_scheme() {
    let folder = certificates().await;
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    let (ca, cert, key) = (
        path("consul-agent-ca.pem"),
        path("dc1-cli-consul-0.pem"),
        path("dc1-cli-consul-0-key.pem"),
    );
    let ca = [("CONSUL_CACERT", &*ca)];
    let (agent, tls_address) = agent_with_tls(&folder, false).await;
    // The resolver reads `127.1` as loopback, and to the client it is a host name like any other.
    let remote = |address: &str| address.replace("127.0.0.1", "127.1");
    let call = async |address: &str| {
        let name = ("CONSUL_TLS_SERVER_NAME", "localhost");
        works(&[("CONSUL_HTTP_ADDR", &remote(address)), ca[0], name]).await
    };
    let in_clear = call(&agent.address).await;
    assert_eq!(in_clear.unwrap_err().kind(), ErrorKind::Rejected);
    call(&tls_address).await.unwrap();

    // Building a client makes no connection.
    let client_certificate = [
        ("CONSUL_CLIENT_CERT", &*cert),
        ("CONSUL_CLIENT_KEY", &*key),
        ("CONSUL_HTTP_SSL_VERIFY", "false"),
    ];
    let turned_off = [ca[0], ("CONSUL_HTTP_SSL", "false")];
    for (address, vars, scheme) in [
        ("consul.test:8501", &ca[..], "https"),
        ("consul.test:8501", &client_certificate, "https"),
        ("consul.test:8500", &[], "http"),
        ("consul.test:8500", &turned_off, "http"),
        ("http://consul.test:8500", &ca, "http"),
        ("127.0.0.1:8500", &ca, "http"),
        ("localhost:8500", &ca, "http"),
        ("[::1]:8500", &ca, "http"),
    ] {
        let vars = [vars, &[("CONSUL_HTTP_ADDR", address)]].concat();
        let consul = ConsulBuilder::from_vars(vars).unwrap().build().unwrap();
        let shown = format!("{consul:?}");
        assert!(shown.contains(&format!("{scheme}://")), "{shown}");
    }
}
