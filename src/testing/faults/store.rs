//! [`Faults`] around a token store.

use async_trait::async_trait;

use super::{Faults, Request, Verdict};
use crate::{
    Error, ErrorKind, Result,
    tokens::{Token, TokenStore},
};

pub(super) struct FaultyStore<S> {
    pub faults: Faults,
    pub store: S,
}

impl<S> FaultyStore<S> {
    async fn call<T>(&self, request: Request, call: impl Future<Output = Result<T>>) -> Result<T> {
        let error = |kind: ErrorKind| Error::new(kind, format!("cannot {request}: injected fault"));
        match self.faults.intercept(&request).await {
            Verdict::Send => self.faults.track(call).await,
            Verdict::SendAndLose => self
                .faults
                .track(call)
                .await
                .and(Err(error(ErrorKind::Unavailable))),
            Verdict::Answer(answer) => Err(error(match answer.status().as_u16() {
                401 => ErrorKind::Unauthenticated,
                403 => ErrorKind::Forbidden,
                409 => ErrorKind::Conflict,
                _ => ErrorKind::Unavailable,
            })),
        }
    }
}

#[async_trait]
impl<S: TokenStore> TokenStore for FaultyStore<S> {
    async fn list(&self) -> Result<Vec<Token>> {
        self.call(
            Request {
                verb: "list",
                resource: "tokens".into(),
                ..Request::default()
            },
            self.store.list(),
        )
        .await
    }

    async fn revoke(&self, token: &Token) -> Result<()> {
        let (namespace, name) = token
            .pod()
            .map(|pod| (pod.namespace().to_owned(), pod.name().to_owned()))
            .unzip();
        let request = Request {
            verb: "delete",
            resource: "tokens".into(),
            namespace,
            name,
            ..Request::default()
        };
        self.call(request, self.store.revoke(token)).await
    }
}
