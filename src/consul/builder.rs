//! Sets up a client, from code or from the variables that the `consul` command reads.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use http::HeaderValue;
use secrecy::{ExposeSecret, SecretString};

use super::{
    Consul, Inner,
    address::Address,
    connect,
    credential::{Credential, secret_header, trim_secret},
    tls::{ClientCertificate, Tls},
};
use crate::{Error, Result, internal::client::DEFAULT_TIMEOUT};

/// Sets up a [`Consul`] client. Its `Debug` shows no secret.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConsulBuilder {
    /// The address is a secret until it has been checked, since people put passwords in URLs.
    address: SecretString,
    require_tls: bool,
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
            require_tls: false,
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
    /// | `CONSUL_HTTP_SSL` | `true` means HTTPS, even with an `http://` address |
    /// | `CONSUL_HTTP_TOKEN_FILE`, `CONSUL_HTTP_TOKEN` | The token; the file wins |
    /// | `CONSUL_HTTP_AUTH` | `user:password`, for a proxy that wants basic auth |
    /// | `CONSUL_CACERT`, `CONSUL_CAPATH` | A file or folder of CAs to trust; the file wins |
    /// | `CONSUL_CLIENT_CERT`, `CONSUL_CLIENT_KEY` | A client certificate |
    /// | `CONSUL_TLS_SERVER_NAME` | The name that the agent's certificate must have |
    /// | `CONSUL_HTTP_SSL_VERIFY` | `false` accepts any certificate |
    /// | `CONSUL_DATACENTER`, `CONSUL_NAMESPACE`, `CONSUL_PARTITION` | As the setters below |
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid), naming the variable that is wrong.
    pub fn from_env() -> Result<Self> {
        let mut vars = Vec::new();
        for (name, value) in std::env::vars_os() {
            let Some(name) = name.to_str().filter(|name| name.starts_with("CONSUL_")) else {
                continue;
            };
            let Ok(value) = value.into_string() else {
                return Err(Error::invalid(format!("invalid {name}: it is not UTF-8")));
            };
            vars.push((name.to_owned(), value));
        }
        Self::from_vars(vars)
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
        let flag = |name: &str| var(name).map(|value| parse_bool(name, value)).transpose();

        let address = var("CONSUL_HTTP_ADDR").unwrap_or("127.0.0.1:8500");
        // `build` parses the address again, but could not name the variable in its error.
        Address::parse(address, false)
            .map_err(|error| error.recast(error.kind(), "CONSUL_HTTP_ADDR"))?;
        let mut builder = Self::new(address.into());
        builder.require_tls = flag("CONSUL_HTTP_SSL")?.unwrap_or(false);
        builder.basic_auth = var("CONSUL_HTTP_AUTH").map(SecretString::from);
        builder.tls.server_name = var("CONSUL_TLS_SERVER_NAME").map(str::to_owned);
        if let Some(ca) = var("CONSUL_CACERT").or(var("CONSUL_CAPATH")) {
            builder = builder.ca(ca);
        }
        match (var("CONSUL_CLIENT_CERT"), var("CONSUL_CLIENT_KEY")) {
            (Some(certificate), Some(key)) => {
                builder = builder.client_certificate(certificate, key);
            }
            (None, None) => {}
            _ => {
                let message = "CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY must be set together";
                return Err(Error::invalid(message));
            }
        }
        builder.tls.skip_verify = flag("CONSUL_HTTP_SSL_VERIFY")? == Some(false);
        if let Some(path) = var("CONSUL_HTTP_TOKEN_FILE") {
            builder = builder.token_file(path);
        } else if let Some(token) = var("CONSUL_HTTP_TOKEN") {
            builder = builder.token(token);
        }
        Ok(builder
            .datacenter(var("CONSUL_DATACENTER").unwrap_or_default())
            .namespace(var("CONSUL_NAMESPACE").unwrap_or_default())
            .partition(var("CONSUL_PARTITION").unwrap_or_default()))
    }

    /// The ACL token to call with. Listing takes `acl = "read"`, and revoking `acl = "write"`.
    pub fn token(mut self, token: impl AsRef<str>) -> Self {
        self.credential = match trim_secret(token.as_ref()) {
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
    #[doc(alias = "ca_file", alias = "ca_path", alias = "root_certificate")]
    pub fn ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.ca = Some(path.into());
        self
    }

    /// Presents a client certificate, from two PEM files.
    #[doc(alias = "mTLS", alias = "identity")]
    pub fn client_certificate(
        mut self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.tls.client_certificate = Some(ClientCertificate {
            certificate: certificate.into(),
            key: key.into(),
        });
        self
    }

    /// The name that the agent's certificate must have, if not the address's host.
    pub fn server_name(mut self, name: impl Into<String>) -> Self {
        self.tls.server_name = Some(name.into());
        self
    }

    /// The datacenter to ask. The default is the agent's own.
    ///
    /// Consul sends a delete to the agent's own datacenter, whatever this says. So each revoke is
    /// checked with a read, and is an [`Invalid`](crate::ErrorKind::Invalid) error if the token
    /// has stayed.
    #[doc(alias = "dc")]
    pub fn datacenter(mut self, datacenter: impl Into<String>) -> Self {
        self.datacenter = datacenter.into();
        self
    }

    /// The Consul namespace. Only Consul Enterprise has these.
    ///
    /// `*` covers the tokens in every namespace, of auth methods that are in `default`. Use it
    /// when consul-k8s mirrors Kubernetes namespaces.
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
    /// [`Invalid`](crate::ErrorKind::Invalid) for a bad address, or a certificate or key that
    /// cannot be read.
    pub fn build(self) -> Result<Consul> {
        let address = Address::parse(self.address.expose_secret(), self.require_tls)?;
        let shown_address = match &address.socket {
            Some(path) => format!("unix://{}", path.display()),
            None => address.base.clone(),
        };
        let http = connect::client(&address, &self.tls)?;
        let basic_auth = self
            .basic_auth
            .as_ref()
            .map(basic_auth_header)
            .transpose()?;
        Ok(Consul(Arc::new(Inner {
            http,
            base: address.base,
            address: shown_address,
            credential: self.credential,
            basic_auth,
            datacenter: self.datacenter,
            namespace: self.namespace,
            partition: self.partition,
            timeout: self.timeout,
        })))
    }
}

/// The header for `user:password`, or for a `user` with no password.
fn basic_auth_header(auth: &SecretString) -> Result<HeaderValue> {
    let auth = auth.expose_secret();
    let (user, password) = auth.split_once(':').unwrap_or((auth, ""));
    let encoded = STANDARD.encode(format!("{user}:{password}"));
    secret_header(&format!("Basic {encoded}"), "basic auth")
}

/// Reads what Go's `strconv.ParseBool` reads. Consul only warns of anything else, but a wrong guess
/// here would send the token in clear.
fn parse_bool(name: &str, value: &str) -> Result<bool> {
    match &*value.to_ascii_lowercase() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => Err(Error::invalid(format!(
            "invalid {name} {value:?}: it must be true or false"
        ))),
    }
}
