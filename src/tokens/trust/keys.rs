//! An auth method that verifies each JWT itself, with public keys that it holds or downloads.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use http::{Method, StatusCode, Uri};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::our_keys;
use crate::{
    Error, ErrorKind, Result,
    internal::{
        client::DEFAULT_TIMEOUT,
        http::{Address, Ca, RemoteServer, RequestFailure, Tls, UseTls},
    },
    pods::{Identity, KeySet, PublicKey},
    tokens::Trusts,
};

const PRODUCT: &str = "the key server";

/// The limit on a key set or a discovery document.
const MAX_ANSWER: usize = 1 << 20;

/// No real key is shorter than this many bytes. A shorter key could occur inside another key by
/// chance.
const SHORTEST_KEY: usize = 32;

/// One place that an auth method gets keys from.
pub(crate) enum PublicKeySource {
    /// A public key or a certificate.
    Pem(String),
    /// The URL of a key set.
    KeySet(Url),
    /// The URL of an OpenID issuer, whose discovery document leads to a key set.
    Issuer(Url),
}

pub(crate) struct Url {
    text: String,
    /// The PEM text of the CAs to trust, unless they are the system's.
    ca: Option<String>,
}

impl PublicKeySource {
    /// The keys in a JSON array of PEM texts.
    pub(crate) fn pems(list: &Value) -> impl Iterator<Item = Self> {
        let texts = list.as_array().into_iter().flatten();
        texts.map(|pem| Self::Pem(pem.as_str().unwrap_or_default().into()))
    }

    /// `None` if `url` is not set.
    pub(crate) fn key_set(url: &Value, ca: &Value) -> Option<Self> {
        Url::new(url, ca).map(Self::KeySet)
    }

    /// `None` if `url` is not set.
    pub(crate) fn issuer(url: &Value, ca: &Value) -> Option<Self> {
        Url::new(url, ca).map(Self::Issuer)
    }

    fn url(&self) -> Option<&Url> {
        match self {
            Self::Pem(_) => None,
            Self::KeySet(url) | Self::Issuer(url) => Some(url),
        }
    }

    /// Each key, as bytes that contain the key's [`numbers`].
    async fn keys(&self) -> Result<Vec<Vec<u8>>> {
        #[derive(Deserialize)]
        struct Discovery {
            jwks_uri: String,
        }
        let set: KeySet = match self {
            Self::Pem(pem) => return Ok(vec![der(pem)]),
            Self::KeySet(url) => url.download(&url.text).await?,
            Self::Issuer(url) => {
                let issuer = url.text.trim_end_matches('/');
                let document = format!("{issuer}/.well-known/openid-configuration");
                let discovery: Discovery = url.download(&document).await?;
                url.download(&discovery.jwks_uri).await?
            }
        };
        Ok(set.keys.iter().map(numbers).collect())
    }
}

/// Compares the public keys of an auth method with this cluster's. The keys behind a URL are
/// downloaded, because several clusters can publish their keys under one URL.
pub(crate) async fn compare_keys(
    sources: &[PublicKeySource],
    cluster: Option<&Identity>,
) -> Result<Trusts> {
    let only_url = match sources {
        [only] => only.url(),
        _ => None,
    };
    if only_url.is_some_and(Url::is_in_cluster_api_server) {
        let why = "it takes its keys from the in-cluster name of the API server, which is the \
                   same in every cluster; put the keys themselves in its configuration to \
                   identify the cluster";
        return Ok(Trusts::OneCluster(Error::new(ErrorKind::Halted, why)));
    }
    let mut theirs = Vec::new();
    for source in sources {
        match source.keys().await {
            Ok(keys) => theirs.extend(keys),
            // Whatever the URL looks like, it may serve the keys of several clusters.
            Err(error) => return undecided(false, error),
        }
    }
    theirs.sort();
    theirs.dedup();
    if theirs.is_empty() {
        return Ok(Trusts::SeveralClusters(
            "its configuration names no key".into(),
        ));
    }
    let ours: Vec<Vec<u8>> = match our_keys(cluster).await {
        Ok(ours) => ours.keys.iter().map(numbers).collect(),
        Err(error) => return undecided(theirs.len() == 1, error),
    };

    let is_ours = |key: &&Vec<u8>| ours.iter().any(|our| contains(key, our));
    let shared = theirs.iter().filter(is_ours).count();
    let mut urls = sources.iter().filter_map(PublicKeySource::url);
    Ok(if shared == 0 {
        Trusts::AnotherCluster("none of its keys is one of this cluster's".into())
    } else if shared < theirs.len() {
        let others = theirs.len() - shared;
        Trusts::SeveralClusters(format!(
            "this cluster lacks {others} of its {} keys",
            theirs.len()
        ))
    } else if urls.all(Url::is_the_same_server_everywhere) {
        Trusts::OnlyThisCluster
    } else {
        let why = "the URL of its keys is not a public HTTPS URL, so the auth method may reach \
                   another server there than this process does";
        Trusts::OneCluster(Error::new(ErrorKind::Halted, why))
    })
}

/// The result of the comparison when either side's keys cannot be read.
fn undecided(is_one_cluster: bool, error: Error) -> Result<Trusts> {
    if is_one_cluster {
        Ok(Trusts::OneCluster(error))
    } else if error.is_fatal() {
        Ok(Trusts::SeveralClusters(format!(
            "its keys cannot be checked ({})",
            error.message()
        )))
    } else {
        Err(error)
    }
}

impl Url {
    fn new(url: &Value, ca: &Value) -> Option<Self> {
        let text = |value: &Value| {
            value
                .as_str()
                .filter(|it| !it.is_empty())
                .map(str::to_owned)
        };
        Some(Self {
            text: text(url)?,
            ca: text(ca),
        })
    }

    fn host(&self) -> String {
        let uri: Uri = self.text.parse().unwrap_or_default();
        let host = uri.host().unwrap_or_default();
        host.trim_end_matches('.').to_ascii_lowercase()
    }

    fn is_in_cluster_api_server(&self) -> bool {
        let host = self.host();
        matches!(&*host, "kubernetes" | "kubernetes.default")
            || format!("{host}.").starts_with("kubernetes.default.svc.")
    }

    /// Whether this URL leads to the same server from the auth method's host as from this process.
    fn is_the_same_server_everywhere(&self) -> bool {
        let host = self.host();
        let is_a_service = !host.contains('.') || format!("{host}.").contains(".svc.");
        self.text.starts_with("https://") && !is_a_service
    }

    /// Reads a public document with this URL's CAs, and with no credential.
    async fn download<T: DeserializeOwned>(&self, url: &str) -> Result<T> {
        const WHAT: &str = "download the keys of an auth method";
        let uri: Uri = url.parse().unwrap_or_default();
        let (Some(scheme @ ("http" | "https")), Some(authority), Some(path)) =
            (uri.scheme_str(), uri.authority(), uri.path_and_query())
        else {
            return Err(Error::invalid(format!(
                "cannot {WHAT}: their URL is not valid"
            )));
        };
        let address = Address::parse(PRODUCT, &format!("{scheme}://{authority}"), UseTls::IfNamed)?;
        let setting = "CA of the key server";
        let tls = Tls {
            ca: self.ca.clone().map(|pem| Ca::Text { pem, setting }),
            ..Tls::default()
        };
        let server = RemoteServer::new(PRODUCT, address, &tls)?;
        let failed = |kind, why: &str| RequestFailure::not_sent(server.error(kind, WHAT, why));
        let exchange = async {
            let request = server.request(&Method::GET, path.as_str());
            let response = server.send(WHAT, request, None).await?;
            let status = response.status();
            if status != StatusCode::OK {
                let may_pass = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
                let kind = if may_pass {
                    ErrorKind::Unavailable
                } else {
                    ErrorKind::Rejected
                };
                return Err(failed(kind, &format!("the answer is {status}")));
            }
            let body = server.read(WHAT, response.into_body(), MAX_ANSWER).await?;
            serde_json::from_slice(&body)
                .map_err(|_| failed(ErrorKind::Invalid, "the answer holds no keys"))
        };
        let downloaded = server.within(DEFAULT_TIMEOUT, WHAT, exchange).await;
        downloaded.map_err(|failure| failure.error)
    }
}

/// The bytes in the first section of a PEM text. They are empty if there is none.
fn der(pem: &str) -> Vec<u8> {
    let body = pem.split("-----").nth(2).unwrap_or_default();
    let base64: String = body.split_whitespace().collect();
    STANDARD.decode(base64).unwrap_or_default()
}

/// The modulus of an RSA key, or the point of an elliptic-curve key. These bytes appear unbroken in
/// the DER form of both a public key and a certificate, so a substring search finds them without a
/// parser.
fn numbers(key: &PublicKey) -> Vec<u8> {
    let decode = |number| URL_SAFE_NO_PAD.decode(number).unwrap_or_default();
    [&key.n, &key.x, &key.y].map(decode).concat()
}

fn contains(key: &[u8], numbers: &[u8]) -> bool {
    numbers.len() >= SHORTEST_KEY && memchr::memmem::find(key, numbers).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_public_https_url_means_the_same_here_as_where_the_auth_method_runs() {
        for (text, is_in_cluster, is_the_same) in [
            ("https://kubernetes.default.svc.cluster.local", true, false),
            ("https://Kubernetes.default.svc:443/", true, false),
            ("https://kubernetes", true, false),
            ("https://oidc.auth.svc/keys", false, false),
            ("https://localhost:8443", false, false),
            ("http://oidc.example.test/id/1", false, false),
            ("https://oidc.example.test/id/1", false, true),
            ("https://kubernetes.example.test", false, true),
        ] {
            let url = Url::new(&text.into(), &Value::Null).unwrap();
            assert_eq!(url.is_in_cluster_api_server(), is_in_cluster, "{text}");
            assert_eq!(url.is_the_same_server_everywhere(), is_the_same, "{text}");
        }
    }

    #[test]
    fn an_rsa_key_is_found_in_its_pem_however_that_was_saved() {
        let modulus = [0xab; 256];
        let body =
            STANDARD.encode([&[0x30, 0x82, 0x01, 0x0a, 0x00], &modulus[..], &[2, 3]].concat());
        let (first, second) = body.split_at(64);
        let pem = format!(
            "\u{feff}-----BEGIN PUBLIC KEY-----\r\n{first}\r\n{second}\r\n-----END PUBLIC KEY-----"
        );
        let key = |modulus: &[u8]| {
            numbers(&PublicKey {
                n: URL_SAFE_NO_PAD.encode(modulus),
                ..PublicKey::default()
            })
        };
        assert!(contains(&der(&pem), &key(&modulus)));
        assert!(!contains(&der(&pem), &key(&[0xac; 256])));
        assert!(!contains(&der(&pem), &key(&[])));
        assert!(!contains(&der("no PEM"), &key(&modulus)));
    }
}
