//! The token that a client calls with, and the handling of secrets that people type.

use std::{
    io,
    path::{Path, PathBuf},
};

use http::HeaderValue;
use secrecy::{ExposeSecret, SecretString};

use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) enum Credential {
    Anonymous,
    Token(SecretString),
    /// The file is read for each request, so that rotating the token needs no restart.
    File(PathBuf),
    /// As `File`, but there is no token while the file is missing.
    OptionalFile(PathBuf),
}

impl Credential {
    /// An empty token means `Anonymous`.
    pub(crate) fn token(token: &str) -> Self {
        match trim_secret(token) {
            "" => Self::Anonymous,
            token => Self::Token(token.into()),
        }
    }

    /// `product` is what the server is called in an error.
    pub(crate) async fn read(&self, product: &str) -> Result<Option<SecretString>> {
        let path = match self {
            Self::Anonymous => return Ok(None),
            Self::Token(token) => return Ok(Some(token.clone())),
            Self::File(path) | Self::OptionalFile(path) => path,
        };
        let is_optional = matches!(self, Self::OptionalFile(_));
        match tokio::fs::read_to_string(path).await {
            Ok(text) => token_in_file(product, path, &text.into()).map(Some),
            Err(error) if is_optional && error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => {
                let message = format!("cannot read the {product} token file {}", path.display());
                Err(Error::invalid(message).with_source(error))
            }
        }
    }
}

fn token_in_file(product: &str, path: &Path, text: &SecretString) -> Result<SecretString> {
    let token = trim_secret(text.expose_secret());
    // An empty token would silently be the anonymous one.
    if token.is_empty() {
        let message = format!("the {product} token file {} is empty", path.display());
        return Err(Error::invalid(message));
    }
    Ok(token.into())
}

/// The body of an error response as text, with the request's secrets removed. A proxy may echo the
/// request.
pub(crate) fn redact<'a>(body: &[u8], secrets: impl IntoIterator<Item = &'a str>) -> String {
    let mut text = String::from_utf8_lossy(body).into_owned();
    for secret in secrets.into_iter().filter(|it| !it.is_empty()) {
        text = text.replace(secret, "[redacted]");
    }
    text
}

/// Removes what editors add to a secret: white space, and a byte-order mark.
pub(crate) fn trim_secret(secret: &str) -> &str {
    secret.trim_start_matches('\u{feff}').trim()
}

/// A header value that `Debug` does not show. An error refers to the secret as `what`, and does not
/// quote it.
pub(crate) fn secret_header(secret: &str, what: &str) -> Result<HeaderValue> {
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
