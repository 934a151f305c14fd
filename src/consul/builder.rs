use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use secrecy::{ExposeSecret, SecretString};

use super::{
    Consul, Credential, Inner, address::Address, connect, secret_header, tls::Tls, trimmed,
};
use crate::{Error, Result, internal::client::DEFAULT_TIMEOUT};

/// Sets up a [`Consul`] client. Its `Debug` shows no secret.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConsulBuilder {
    /// Secret until it has been checked: people put passwords in URLs.
    address: SecretString,
    https: bool,
    credential: Credential,
    basic_auth: Option<SecretString>,
    tls: Tls,
    datacenter: String,
    namespace: String,
    partition: String,
    timeout: Duration,
}

impl ConsulBuilder {
    pub(super) fn new(address: String) -> Self {
        Self {
            address: address.into(),
            https: false,
            credential: Credential::Anonymous,
            basic_auth: None,
            tls: Tls::default(),
            datacenter: String::new(),
            namespace: String::new(),
            partition: String::new(),
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// Reads the variables that the `consul` command reads. An empty one counts as unset.
    ///
    /// | Variable | Meaning |
    /// |---|---|
    /// | `CONSUL_HTTP_ADDR` | As for [`Consul::builder`]; `127.0.0.1:8500` by default |
    /// | `CONSUL_HTTP_SSL` | Use HTTPS if the address has no scheme |
    /// | `CONSUL_HTTP_TOKEN_FILE`, `CONSUL_HTTP_TOKEN` | The token; the file wins |
    /// | `CONSUL_HTTP_AUTH` | `user:password`, for a proxy that wants basic auth |
    /// | `CONSUL_CACERT`, `CONSUL_CAPATH` | A file or folder of CAs to trust; the file wins |
    /// | `CONSUL_CLIENT_CERT`, `CONSUL_CLIENT_KEY` | A client certificate |
    /// | `CONSUL_TLS_SERVER_NAME` | The name that the agent's certificate must have |
    /// | `CONSUL_HTTP_SSL_VERIFY` | `false` accepts any certificate |
    /// | `CONSUL_DATACENTER`, `CONSUL_NAMESPACE`, `CONSUL_PARTITION` | Passed on with each request |
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid), naming the variable that is wrong.
    pub fn from_env() -> Result<Self> {
        let ours =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        let vars = ours
            .filter(|(name, _)| name.starts_with("CONSUL_"))
            .map(|(name, value)| match value.into_string() {
                Ok(value) => Ok((name, value)),
                Err(_) => Err(Error::invalid(format!("invalid {name}: it is not UTF-8"))),
            });
        Self::from_vars(vars.collect::<Result<Vec<_>>>()?)
    }

    /// As [`from_env`](Self::from_env), with the variables given as pairs.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid), naming the variable that is wrong.
    pub fn from_vars(
        vars: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self> {
        let vars: HashMap<String, String> = vars
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        let var = |name: &str| {
            vars.get(name)
                .map(|value| value.trim())
                .filter(|value| !value.is_empty())
        };
        let flag = |name: &str| var(name).map(|value| boolean(name, value)).transpose();

        let address = var("CONSUL_HTTP_ADDR").unwrap_or("127.0.0.1:8500");
        Address::parse(address, false)
            .map_err(|error| error.recast(error.kind(), "CONSUL_HTTP_ADDR"))?;
        let mut builder = Self::new(address.into());
        builder.https = flag("CONSUL_HTTP_SSL")?.unwrap_or(false);
        builder.basic_auth = var("CONSUL_HTTP_AUTH").map(SecretString::from);
        builder.tls = Tls {
            ca: var("CONSUL_CACERT")
                .or(var("CONSUL_CAPATH"))
                .map(PathBuf::from),
            identity: match (var("CONSUL_CLIENT_CERT"), var("CONSUL_CLIENT_KEY")) {
                (Some(cert), Some(key)) => Some((cert.into(), key.into())),
                (None, None) => None,
                _ => {
                    return Err(Error::invalid(
                        "CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY must be set together",
                    ));
                }
            },
            server_name: var("CONSUL_TLS_SERVER_NAME").map(str::to_owned),
            accept_any: !flag("CONSUL_HTTP_SSL_VERIFY")?.unwrap_or(true),
        };
        builder = match (var("CONSUL_HTTP_TOKEN_FILE"), var("CONSUL_HTTP_TOKEN")) {
            (Some(path), _) => builder.token_file(path),
            (None, token) => builder.token(token.unwrap_or_default()),
        };
        let text = |name: &str| var(name).unwrap_or_default();
        Ok(builder
            .datacenter(text("CONSUL_DATACENTER"))
            .namespace(text("CONSUL_NAMESPACE"))
            .partition(text("CONSUL_PARTITION")))
    }

    /// The ACL token to call with. Listing takes `acl = "read"`, and revoking `acl = "write"`.
    pub fn token(mut self, token: impl AsRef<str>) -> Self {
        self.credential = match trimmed(token.as_ref()) {
            "" => Credential::Anonymous,
            token => Credential::Token(token.into()),
        };
        self
    }

    /// A file with the ACL token. It is read for each request, so it can be rotated.
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.credential = Credential::File(path.into());
        self
    }

    /// Trusts only the CAs in this PEM file, or folder of files, instead of the system's.
    pub fn ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.ca = Some(path.into());
        self
    }

    /// Presents a client certificate, from two PEM files.
    pub fn client_certificate(
        mut self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.tls.identity = Some((certificate.into(), key.into()));
        self
    }

    /// The name that the agent's certificate must have, if not the address's host.
    pub fn server_name(mut self, name: impl Into<String>) -> Self {
        self.tls.server_name = Some(name.into());
        self
    }

    /// The datacenter to ask. The default is the agent's own.
    pub fn datacenter(mut self, datacenter: impl Into<String>) -> Self {
        self.datacenter = datacenter.into();
        self
    }

    /// The Consul namespace. Only Consul Enterprise has these.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = namespace.into();
        self
    }

    /// The admin partition. Only Consul Enterprise has these.
    pub fn partition(mut self, partition: impl Into<String>) -> Self {
        self.partition = partition.into();
        self
    }

    /// How long one request may take: 15 s by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Reads the certificates, and makes the client. It does not connect yet.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for a bad address, or a certificate or key that cannot
    /// be read.
    pub fn build(self) -> Result<Consul> {
        let Self {
            address,
            https,
            credential,
            basic_auth,
            tls,
            datacenter,
            namespace,
            partition,
            timeout,
        } = self;
        let parsed = Address::parse(address.expose_secret(), https)?;
        let basic_auth = basic_auth.map(|auth| {
            let colon = if auth.expose_secret().contains(':') {
                ""
            } else {
                ":"
            };
            secret_header(
                &format!(
                    "Basic {}",
                    STANDARD.encode([auth.expose_secret(), colon].concat())
                ),
                "basic auth",
            )
        });
        let address = parsed.socket.as_ref().map_or_else(
            || parsed.base.clone(),
            |path| format!("unix://{}", path.display()),
        );
        let (http, basic_auth) = (connect::client(&parsed, &tls)?, basic_auth.transpose()?);
        Ok(Consul(Arc::new(Inner {
            http,
            base: parsed.base,
            address,
            credential,
            basic_auth,
            datacenter,
            namespace,
            partition,
            timeout,
        })))
    }
}

/// As Go's `strconv.ParseBool`. Consul only warns of anything else; we will not guess about TLS.
fn boolean(name: &str, value: &str) -> Result<bool> {
    match &*value.to_ascii_lowercase() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => Err(Error::invalid(format!(
            "invalid {name} {value:?}: it must be true or false"
        ))),
    }
}
