//! The three calls of Vault's token API that identify tokens by accessor: list, look up and revoke.

use std::{borrow::Cow, collections::HashMap};

use bytes::Bytes;
use serde::Deserialize;
use serde_json::json;

use super::{Vault, request::NO_DETAILS};
use crate::{ErrorKind, Result, internal::http::RequestFailure};

const LIST: &str = "list the token accessors";
const MAX_ACCESSORS: usize = 1_000_000;

/// The result of looking up a token. These fields never change during the token's life.
#[derive(Deserialize)]
pub(super) struct TokenLookup {
    /// The request that made the token.
    pub path: String,
    pub meta: Option<HashMap<String, String>>,
}

/// The answer to a list. The accessors are borrowed from it, so that they are not copied.
pub(super) struct AccessorList(Option<Bytes>);

impl AccessorList {
    pub(super) fn decode(&self, vault: &Vault) -> Result<Vec<Cow<'_, str>>> {
        #[derive(Deserialize)]
        struct AccessorKeys<'a> {
            #[serde(borrow)]
            keys: Vec<Accessor<'a>>,
        }
        #[derive(Deserialize)]
        struct Accessor<'a>(#[serde(borrow)] Cow<'a, str>);

        let Some(body) = &self.0 else {
            return Ok(Vec::new());
        };
        let AccessorKeys { keys } = vault.decode(LIST, body)?;
        if keys.len() > MAX_ACCESSORS {
            let why = format!("there are more than the limit of {MAX_ACCESSORS} tokens");
            return Err(vault.error(ErrorKind::Invalid, LIST, &why));
        }
        Ok(keys.into_iter().map(|it| it.0).collect())
    }
}

impl Vault {
    /// The accessors of every token, of every mount.
    pub(super) async fn list_accessors(&self) -> Result<AccessorList, RequestFailure> {
        match self
            .send(LIST, "auth/token/accessors?list=true", None)
            .await
        {
            Ok(body) => Ok(AccessorList(Some(body))),
            // This is how Vault says that a list is empty.
            Err(failure) if failure.code() == Some(404) && failure.says(NO_DETAILS) => {
                Ok(AccessorList(None))
            }
            Err(failure) => Err(failure),
        }
    }

    /// `None` if the token has gone.
    pub(super) async fn look_up(
        &self,
        accessor: &str,
    ) -> Result<Option<TokenLookup>, RequestFailure> {
        let what = format!("look up token {accessor}");
        let send = |accessor| {
            let json = json!({"accessor": accessor});
            self.send(&what, "auth/token/lookup-accessor", Some(json))
        };
        match send(accessor).await {
            Ok(body) => self
                .decode(&what, &body)
                .map(Some)
                .map_err(RequestFailure::not_sent),
            Err(failure) if is_gone(&failure) => Ok(None),
            // Vault also answers "permission denied" for an accessor whose token is gone. To
            // distinguish that from a missing capability, look up a made-up accessor: only a caller
            // that has the capability is told "invalid accessor".
            Err(failure) if failure.error.kind() == ErrorKind::Forbidden => {
                match send("no-such-accessor").await {
                    // The capability may have been granted since the first try.
                    Err(second) if is_gone(&second) => match send(accessor).await {
                        Ok(body) => self
                            .decode(&what, &body)
                            .map(Some)
                            .map_err(RequestFailure::not_sent),
                        Err(third)
                            if is_gone(&third) || third.error.kind() == ErrorKind::Forbidden =>
                        {
                            Ok(None)
                        }
                        Err(third) => Err(third),
                    },
                    Err(second) if !second.error.is_fatal() => Err(second),
                    _ => Err(failure),
                }
            }
            Err(failure) => Err(failure),
        }
    }

    /// Revokes a token, with its child tokens and its leases. If the token is already gone, the
    /// result is `Ok`.
    pub(super) async fn revoke(&self, accessor: &str) -> Result<(), RequestFailure> {
        let what = format!("revoke token {accessor}");
        let json = json!({"accessor": accessor});
        match self
            .send(&what, "auth/token/revoke-accessor", Some(json))
            .await
        {
            Ok(body) if body.is_empty() => Ok(()),
            // Vault sends a body only to warn that the token was already gone. The body is decoded
            // to check that it comes from Vault, and not from a proxy.
            Ok(body) => self
                .decode::<()>(&what, &body)
                .map_err(RequestFailure::not_sent),
            Err(failure) if is_gone(&failure) => Ok(()),
            Err(failure) => Err(failure),
        }
    }
}

fn is_gone(failure: &RequestFailure) -> bool {
    failure.code() == Some(400)
        && (failure.says("invalid accessor") || failure.says("token not found"))
}
