//! The variables that the `vault` command reads.

use kube_steady::{Result, testing::Sandbox};

use super::*;

/// Makes a call that needs a token with a capability.
async fn works(vars: &[(&str, &str)]) -> Result<()> {
    let vault = VaultBuilder::from_vars(vars.iter().copied())?.build()?;
    vault
        .tokens(["jwt"])
        .revoke(&Token::new("gone", None))
        .await
}

#[tokio::test]
async fn speaks_tls_with_a_ca_from_a_file_from_text_or_from_a_folder() {
    let vault = VaultServer::dev_with_tls().await;
    let folder = vault.sandbox.path().to_str().unwrap();
    let file = format!("{folder}/vault-ca.pem");
    let pem = std::fs::read_to_string(&file).unwrap();
    let url = format!("https://{}", vault.address);
    let ca = ("VAULT_CACERT", &*file);
    for (vars, expected) in [
        (vec![ca], None),
        (vec![ca, ("VAULT_ADDR", &vault.address)], None),
        (vec![ca, ("VAULT_TLS_SERVER_NAME", "localhost")], None),
        (vec![("VAULT_CACERT_BYTES", &pem)], None),
        (vec![("VAULT_CAPATH", folder)], None),
        (vec![("VAULT_SKIP_VERIFY", "1")], None),
        (
            vec![ca, ("VAULT_TLS_SERVER_NAME", "other")],
            Some(ErrorKind::Rejected),
        ),
        (
            vec![("VAULT_CACERT_BYTES", "no PEM")],
            Some(ErrorKind::Invalid),
        ),
    ] {
        let vars = [&[("VAULT_ADDR", &*url), ("VAULT_TOKEN", ROOT)], &vars[..]].concat();
        let result = works(&vars).await;
        assert_eq!(
            result.as_ref().err().map(|it| it.kind()),
            expected,
            "{vars:?}: {result:?}"
        );
    }
}

#[tokio::test]
async fn the_token_comes_from_a_file_a_variable_or_the_home_folder_in_that_order() {
    let url = VaultServer::shared().await.url();
    let home = Sandbox::new().unwrap();
    let file = home.path().join(".vault-token");
    let in_home = ("HOME", home.path().to_str().unwrap());
    let in_file = ("VAULT_TOKEN_FILE", file.to_str().unwrap());
    let kind_with = async |vars: &[(&str, &str)]| {
        let result = works(&[&[("VAULT_ADDR", &*url)], vars].concat()).await;
        result.err().map(|it| it.kind())
    };
    assert_eq!(
        kind_with(&[in_home]).await,
        Some(ErrorKind::Unauthenticated)
    );
    assert_eq!(kind_with(&[in_file]).await, Some(ErrorKind::Invalid));

    std::fs::write(&file, format!("\u{feff}{ROOT}\r\n")).unwrap();
    let wrong = ("VAULT_TOKEN", "wrong");
    assert_eq!(kind_with(&[in_home]).await, None);
    assert_eq!(kind_with(&[in_file, wrong]).await, None);
    assert_eq!(
        kind_with(&[in_home, wrong]).await,
        Some(ErrorKind::Unauthenticated)
    );
}

#[tokio::test]
async fn the_agents_address_the_namespace_the_headers_and_the_timeout_are_used() {
    let agent = stand_in(|request| async move {
        let header = |name| request.headers().get(name).map(|it| it.to_str().unwrap());
        match ["x-vault-namespace", "x-proxy-key", "x-vault-request"].map(header) {
            [Some("team/a"), Some("hunter2"), Some("true")] => (204, String::new()),
            _ => std::future::pending().await,
        }
    })
    .await;
    let (agent_url, url) = (
        format!("http://{}", agent.address),
        VaultServer::shared().await.url(),
    );
    let vars = [
        ("VAULT_AGENT_ADDR", &*agent_url),
        ("VAULT_ADDR", &url),
        ("VAULT_TOKEN", "hunter2"),
        ("VAULT_HEADERS", r#"{"X-Proxy-Key": "hunter2"}"#),
    ];
    works(&[&vars[..], &[("VAULT_NAMESPACE", "team/a")]].concat())
        .await
        .unwrap();
    let silent = works(&[&vars[..], &[("VAULT_CLIENT_TIMEOUT", "50ms")]].concat()).await;
    assert_eq!(silent.unwrap_err().kind(), ErrorKind::Timeout);

    let builder = VaultBuilder::from_vars(vars).unwrap();
    let debug = format!("{builder:?} {:?}", builder.clone().build().unwrap());
    assert!(!debug.contains("hunter2"), "{debug}");
}

#[test]
fn a_bad_variable_is_named_and_not_quoted_if_it_may_hold_a_secret() {
    for (name, value) in [
        ("VAULT_ADDR", "https://user:hunter2@vault"),
        ("VAULT_AGENT_ADDR", "$(HOST_IP):8100"),
        ("VAULT_SKIP_VERIFY", "yes"),
        ("VAULT_CLIENT_KEY", "alone"),
        ("VAULT_CLIENT_TIMEOUT", "soon"),
        ("VAULT_HEADERS", "X-Key: hunter2"),
        ("VAULT_HEADERS", r#"{"X-Vault-Token": "hunter2"}"#),
        ("VAULT_HEADERS", r#"{"X-Key": "hunter2\r\nHost: other"}"#),
    ] {
        let error = VaultBuilder::from_vars([(name, value)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        assert!(error.message().contains(name), "{error}");
        assert!(!error.message().contains("hunter2"), "{error}");
    }
}
