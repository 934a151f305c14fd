//! Sets up a client, from code or from the variables that the `consul` command reads.

use std::{path::PathBuf, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use http::HeaderValue;
use secrecy::{ExposeSecret, SecretString};

use super::{Consul, Inner, PRODUCT};
use crate::{
    Result,
    internal::{
        client::DEFAULT_TIMEOUT,
        http::{
            Address, Ca, ClientCertificate, Credential, RemoteServer, Tls, UseTls, Vars,
            secret_header,
        },
    },
};

/// A token list has no pages, so it may take as long as a reaper's default budget.
const LIST_TIMEOUT: Duration = Duration::from_secs(60);

/// Sets up a [`Consul`] client. Its `Debug` shows no secret.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConsulBuilder {
    /// The address is treated as a secret until it has been checked, since people put passwords in
    /// URLs.
    address: SecretString,
    /// Whether the user has turned TLS on or off.
    wants_tls: Option<bool>,
    credential: Credential,
    basic_auth: Option<SecretString>,
    tls: Tls,
    datacenter: String,
    namespace: String,
    partition: String,
    timeout: Option<Duration>,
}

impl ConsulBuilder {
    pub(super) fn new(address: String) -> Self {
        Self {
            address: address.into(),
            wants_tls: None,
            credential: Credential::Anonymous,
            basic_auth: None,
            tls: Tls::default(),
            datacenter: String::new(),
            namespace: String::new(),
            partition: String::new(),
            timeout: None,
        }
    }

    /// Reads the variables that the `consul` command reads. An empty one counts as unset.
    ///
    /// | Variable | Meaning |
    /// |---|---|
    /// | `CONSUL_HTTP_ADDR` | As for [`Consul::builder`]; `127.0.0.1:8500` by default |
    /// | `CONSUL_HTTP_SSL` | `true` means HTTPS, even with `http://`. `false` means HTTP if the address has no scheme |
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
        Self::from_vars(Vars::in_env("CONSUL_")?)
    }

    /// As [`from_env`](Self::from_env), with the variables given as pairs.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid), naming the variable that is wrong.
    pub fn from_vars(
        vars: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self> {
        let vars = Vars::new(vars);
        let var = |name| vars.get(name);

        let address = var("CONSUL_HTTP_ADDR").unwrap_or("127.0.0.1:8500");
        // `build` parses the address again, but could not name the variable in its error.
        Address::parse(PRODUCT, address, UseTls::IfNamed)
            .map_err(|error| error.recast(error.kind(), "CONSUL_HTTP_ADDR"))?;
        let mut builder = Self::new(address.into());
        builder.wants_tls = vars.flag("CONSUL_HTTP_SSL")?;
        builder.basic_auth = var("CONSUL_HTTP_AUTH").map(SecretString::from);
        builder.tls.server_name = var("CONSUL_TLS_SERVER_NAME").map(str::to_owned);
        if let Some(ca) = var("CONSUL_CACERT").or(var("CONSUL_CAPATH")) {
            builder = builder.ca(ca);
        }
        builder.tls.client_certificate =
            vars.client_certificate("CONSUL_CLIENT_CERT", "CONSUL_CLIENT_KEY")?;
        builder.tls.skip_verify = vars.flag("CONSUL_HTTP_SSL_VERIFY")? == Some(false);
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
        self.credential = Credential::token(token.as_ref());
        self
    }

    /// A file with the ACL token. It is read for each request, so it can be rotated.
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.credential = Credential::File(path.into());
        self
    }

    /// Trusts only the CAs in this PEM file, or folder of files, instead of the system's.
    ///
    /// With a CA, a client certificate or a server name, an address with no scheme means HTTPS,
    /// unless its host is loopback.
    #[doc(alias = "ca_file", alias = "ca_path", alias = "root_certificate")]
    pub fn ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.ca = Some(Ca::Path(path.into()));
        self
    }

    /// Presents a client certificate, from two PEM files.
    #[doc(alias = "mTLS", alias = "identity")]
    pub fn client_certificate(
        mut self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.tls.client_certificate = Some(ClientCertificate::new(certificate, key));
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

    /// How long one request may take: by default 15 s, and a minute for a list of tokens. A login
    /// has [its own timeout](super::Login::timeout) instead.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Reads the certificates, and makes the client. It does not connect yet.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for a bad address, or a certificate or key that
    /// cannot be read.
    pub fn build(self) -> Result<Consul> {
        let use_tls = match self.wants_tls {
            Some(true) => UseTls::Always,
            // Here the `consul` command would ignore the certificates, and send the token
            // unencrypted.
            None if self.tls.is_configured() => UseTls::IfRemote,
            Some(false) | None => UseTls::IfNamed,
        };
        let address = Address::parse(PRODUCT, self.address.expose_secret(), use_tls)?;
        let basic_auth = self
            .basic_auth
            .as_ref()
            .map(basic_auth_header)
            .transpose()?;
        Ok(Consul(Arc::new(Inner {
            server: RemoteServer::new(PRODUCT, address, &self.tls)?,
            credential: self.credential,
            basic_auth,
            datacenter: self.datacenter,
            namespace: self.namespace,
            partition: self.partition,
            timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT),
            list_timeout: self.timeout.unwrap_or(LIST_TIMEOUT),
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
