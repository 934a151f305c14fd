//! Sets up a client, from code or from the variables that the `vault` command reads.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use http::{HeaderMap, HeaderName, HeaderValue};
use secrecy::{ExposeSecret, SecretString};

use super::{Inner, PRODUCT, Vault};
use crate::{
    Error, Result,
    internal::http::{
        Address, Ca, ClientCertificate, Credential, RemoteServer, Tls, UseTls, Vars, secret_header,
    },
};

/// Sets up a [`Vault`] client. Its `Debug` shows no secret.
#[derive(Clone, Debug)]
#[must_use]
pub struct VaultBuilder {
    /// The address is treated as a secret until it has been checked, since people put passwords in
    /// URLs.
    address: SecretString,
    credential: Credential,
    tls: Tls,
    namespace: String,
    headers: HeaderMap,
    timeout: Duration,
}

impl VaultBuilder {
    pub(super) fn new(address: String) -> Self {
        Self {
            address: address.into(),
            credential: Credential::Anonymous,
            tls: Tls::default(),
            namespace: String::new(),
            headers: HeaderMap::new(),
            timeout: Duration::from_secs(60),
        }
    }

    /// Reads the variables that the `vault` command reads, and `VAULT_TOKEN_FILE`. An empty
    /// variable counts as unset. In each row, the first variable that is set wins.
    ///
    /// | Variable | Meaning |
    /// |---|---|
    /// | `VAULT_AGENT_ADDR`, `VAULT_ADDR` | As for [`Vault::builder`]; `https://127.0.0.1:8200` by default |
    /// | `VAULT_TOKEN_FILE`, `VAULT_TOKEN`, the file `$HOME/.vault-token` | The token |
    /// | `VAULT_CACERT`, `VAULT_CACERT_BYTES`, `VAULT_CAPATH` | The CAs to trust: a file, PEM text, or a folder |
    /// | `VAULT_CLIENT_CERT` with `VAULT_CLIENT_KEY` | A client certificate |
    /// | `VAULT_TLS_SERVER_NAME` | The name that the server's certificate must have |
    /// | `VAULT_SKIP_VERIFY` | `true` accepts any certificate |
    /// | `VAULT_NAMESPACE` | As [`namespace`](Self::namespace) |
    /// | `VAULT_CLIENT_TIMEOUT` | As [`timeout`](Self::timeout): seconds, or as in `1m30s` |
    /// | `VAULT_HEADERS` | More headers for a proxy, as a JSON object |
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid), naming the variable that is wrong.
    pub fn from_env() -> Result<Self> {
        let home = std::env::var("HOME").map(|home| ("HOME".to_owned(), home));
        Self::from_vars(Vars::in_env("VAULT_")?.into_iter().chain(home))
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
        let name = match vars.get("VAULT_AGENT_ADDR") {
            Some(_) => "VAULT_AGENT_ADDR",
            None => "VAULT_ADDR",
        };
        let address = vars.get(name).unwrap_or("127.0.0.1:8200");
        // `build` parses the address again, but could not name the variable in its error.
        Address::parse(PRODUCT, address, UseTls::ByDefault)
            .map_err(|error| error.recast(error.kind(), name))?;

        let mut builder = Self::new(address.into());
        builder.credential = credential(&vars);
        builder.tls = Tls {
            ca: ca(&vars),
            client_certificate: vars.client_certificate("VAULT_CLIENT_CERT", "VAULT_CLIENT_KEY")?,
            server_name: vars.get("VAULT_TLS_SERVER_NAME").map(str::to_owned),
            skip_verify: vars.flag("VAULT_SKIP_VERIFY")? == Some(true),
        };
        if let Some(text) = vars.get("VAULT_CLIENT_TIMEOUT") {
            builder.timeout = parse_duration(text).ok_or_else(|| {
                Error::invalid(format!(
                    "invalid VAULT_CLIENT_TIMEOUT {text:?}: it must be above zero, as in 90 or \
                     1m30s"
                ))
            })?;
        }
        if let Some(json) = vars.get("VAULT_HEADERS") {
            builder.headers = parse_headers(json).ok_or_else(|| {
                let why = "it must be a JSON object of header names and one-line ASCII values, \
                           with no X-Vault- header";
                Error::invalid(format!("invalid VAULT_HEADERS: {why}"))
            })?;
        }
        Ok(builder.namespace(vars.get("VAULT_NAMESPACE").unwrap_or_default()))
    }

    /// The token to call with. [The manual](crate::guide::vault#the-reapers-policy) has its policy.
    pub fn token(mut self, token: impl AsRef<str>) -> Self {
        self.credential = Credential::token(token.as_ref());
        self
    }

    /// A file with the token, such as the sink of a Vault Agent. It is read for each request, so the
    /// token can be replaced.
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.credential = Credential::File(path.into());
        self
    }

    /// Trusts only the CAs in this PEM file, or folder of files, instead of the system's.
    pub fn ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.ca = Some(Ca::Path(path.into()));
        self
    }

    /// Presents a client certificate, from two PEM files.
    pub fn client_certificate(
        mut self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.tls.client_certificate = Some(ClientCertificate::new(certificate, key));
        self
    }

    /// The name that the server's certificate must have, if not the address's host.
    pub fn server_name(mut self, name: impl Into<String>) -> Self {
        self.tls.server_name = Some(name.into());
        self
    }

    /// The Vault namespace that holds the auth mounts. Only Vault Enterprise has these.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = namespace.into();
        self
    }

    /// How long one request may take: a minute by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Reads the certificates, and makes the client. It does not connect yet.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for a bad address or namespace, or a certificate or
    /// key that cannot be read.
    pub fn build(self) -> Result<Vault> {
        let address = Address::parse(PRODUCT, self.address.expose_secret(), UseTls::ByDefault)?;
        let mut headers = self.headers;
        // An agent can be set to require this header.
        headers.insert("x-vault-request", HeaderValue::from_static("true"));
        if !self.namespace.is_empty() {
            let namespace = secret_header(&self.namespace, "Vault namespace")?;
            headers.insert("x-vault-namespace", namespace);
        }
        Ok(Vault(Arc::new(Inner {
            server: RemoteServer::new(PRODUCT, address, &self.tls)?,
            credential: self.credential,
            headers,
            timeout: self.timeout,
        })))
    }
}

fn credential(vars: &Vars) -> Credential {
    if let Some(path) = vars.get("VAULT_TOKEN_FILE") {
        Credential::File(path.into())
    } else if let Some(token) = vars.get("VAULT_TOKEN") {
        Credential::token(token)
    } else if let Some(home) = vars.get("HOME") {
        // A missing file is not an error, because a Vault Agent may add its own token to a request.
        Credential::OptionalFile(Path::new(home).join(".vault-token"))
    } else {
        Credential::Anonymous
    }
}

fn ca(vars: &Vars) -> Option<Ca> {
    let path = |name| vars.get(name).map(|path| Ca::Path(path.into()));
    let setting = "VAULT_CACERT_BYTES";
    let pem = vars.get(setting).map(str::to_owned);
    let text = pem.map(|pem| Ca::Text { pem, setting });
    path("VAULT_CACERT").or(text).or(path("VAULT_CAPATH"))
}

/// Reads a number of seconds, or a duration as Go writes it.
fn parse_duration(text: &str) -> Option<Duration> {
    let mut seconds = 0.0;
    let mut rest = text;
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(char::is_alphabetic).unwrap_or(rest.len()));
        let unit_length = after.find(|it: char| !it.is_alphabetic());
        let (unit, after) = after.split_at(unit_length.unwrap_or(after.len()));
        let factor = match unit {
            "ms" => 0.001,
            "" | "s" => 1.0,
            "m" => 60.0,
            "h" => 3600.0,
            _ => return None,
        };
        seconds += number.parse::<f64>().ok()? * factor;
        rest = after;
    }
    Duration::try_from_secs_f64(seconds)
        .ok()
        .filter(|it| !it.is_zero())
}

/// The values may be secrets, so no error quotes them.
fn parse_headers(json: &str) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in serde_json::from_str::<BTreeMap<String, String>>(json).ok()? {
        let name = HeaderName::try_from(name).ok()?;
        if name.as_str().starts_with("x-vault-") {
            return None;
        }
        headers
            .try_insert(name, secret_header(&value, "header").ok()?)
            .ok()?;
    }
    Some(headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_timeout_as_the_vault_command_does() {
        for (text, millis) in [
            ("90", 90_000),
            ("1m30s", 90_000),
            ("1.5h", 5_400_000),
            ("250ms", 250),
        ] {
            assert_eq!(parse_duration(text), Some(Duration::from_millis(millis)));
        }
        for text in ["0", "-1", "s", "1x", "1 s", "inf", "NaN", "1e999", "é"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }
}
