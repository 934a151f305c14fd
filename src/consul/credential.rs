//! The ACL token that a client calls with, and the handling of secrets that people type.

use std::path::{Path, PathBuf};

use http::HeaderValue;
use secrecy::{ExposeSecret, SecretString};

use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(super) enum Credential {
    Anonymous,
    Token(SecretString),
    /// The file is read for each request, so that rotating the token needs no restart.
    File(PathBuf),
}

impl Credential {
    pub(super) async fn read(&self) -> Result<Option<SecretString>> {
        match self {
            Self::Anonymous => Ok(None),
            Self::Token(token) => Ok(Some(token.clone())),
            Self::File(path) => read_token_file(path).await.map(Some),
        }
    }
}

async fn read_token_file(path: &Path) -> Result<SecretString> {
    let name = path.display();
    let text = match tokio::fs::read_to_string(path).await {
        Ok(text) => SecretString::from(text),
        Err(error) => {
            let message = format!("cannot read the Consul token file {name}");
            return Err(Error::invalid(message).with_source(error));
        }
    };
    let token = trim_secret(text.expose_secret());
    // An empty token would silently be the anonymous one.
    if token.is_empty() {
        let message = format!("the Consul token file {name} is empty");
        return Err(Error::invalid(message));
    }
    Ok(token.into())
}

/// Removes what editors add to a secret: white space, and a byte-order mark.
pub(super) fn trim_secret(secret: &str) -> &str {
    secret.trim_start_matches('\u{feff}').trim()
}

/// A header value that `Debug` does not show. The error calls it `what`, and does not quote it.
pub(super) fn secret_header(secret: &str, what: &str) -> Result<HeaderValue> {
    match HeaderValue::from_str(secret) {
        Ok(mut value) if secret.is_ascii() => {
            value.set_sensitive(true);
            Ok(value)
        }
        _ => {
            let message = format!("invalid {what}: it must be one line of ASCII text");
            Err(Error::invalid(message))
        }
    }
}
