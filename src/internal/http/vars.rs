//! The environment variables that set up a client.

use std::collections::HashMap;

use super::ClientCertificate;
use crate::{Error, Result};

pub(crate) struct Vars(HashMap<String, String>);

impl Vars {
    pub(crate) fn new(
        vars: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let vars = vars.into_iter();
        Self(
            vars.map(|(name, value)| (name.into(), value.into()))
                .collect(),
        )
    }

    /// The process's variables whose names start with `prefix`.
    pub(crate) fn in_env(prefix: &str) -> Result<Vec<(String, String)>> {
        let mut vars = Vec::new();
        for (name, value) in std::env::vars_os() {
            let Some(name) = name.to_str().filter(|name| name.starts_with(prefix)) else {
                continue;
            };
            let Ok(value) = value.into_string() else {
                return Err(Error::invalid(format!("invalid {name}: it is not UTF-8")));
            };
            vars.push((name.to_owned(), value));
        }
        Ok(vars)
    }

    /// An empty variable counts as unset.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        let value = self.0.get(name)?.trim();
        (!value.is_empty()).then_some(value)
    }

    /// Reads what Go's `strconv.ParseBool` reads. Anything else is an error, because a wrong guess
    /// could send a token in clear.
    pub(crate) fn flag(&self, name: &str) -> Result<Option<bool>> {
        let Some(value) = self.get(name) else {
            return Ok(None);
        };
        match &*value.to_ascii_lowercase() {
            "1" | "t" | "true" => Ok(Some(true)),
            "0" | "f" | "false" => Ok(Some(false)),
            _ => Err(Error::invalid(format!(
                "invalid {name} {value:?}: it must be true or false"
            ))),
        }
    }

    /// The two files that the variables `certificate` and `key` name.
    pub(crate) fn client_certificate(
        &self,
        certificate: &str,
        key: &str,
    ) -> Result<Option<ClientCertificate>> {
        match (self.get(certificate), self.get(key)) {
            (Some(certificate), Some(key)) => Ok(Some(ClientCertificate::new(certificate, key))),
            (None, None) => Ok(None),
            _ => Err(Error::invalid(format!(
                "{certificate} and {key} must be set together"
            ))),
        }
    }
}
