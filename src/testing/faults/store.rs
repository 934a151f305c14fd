//! [`Faults`] around a token store.

use async_trait::async_trait;

use super::{Decision, Faults, Incarnation, Request};
use crate::{
    Error, ErrorKind, Result,
    tokens::{Token, TokenStore},
};

pub(super) struct FaultyStore<S> {
    pub faults: Faults,
    pub incarnation: Incarnation,
    pub store: S,
}

impl<S> FaultyStore<S> {
    async fn call<T>(&self, request: Request, call: impl Future<Output = Result<T>>) -> Result<T> {
        let error = |kind: ErrorKind| Error::new(kind, format!("cannot {request}: injected fault"));
        let serve = async {
            let _in_flight = self.faults.track(&request);
            call.await
        };
        let result = match self.faults.intercept(&request, self.incarnation).await {
            Decision::Send => serve.await,
            Decision::SendLast(_crash) => serve.await,
            Decision::SendAndLose => serve.await.and(Err(error(ErrorKind::Unavailable))),
            Decision::Break => Err(error(ErrorKind::Unavailable)),
            Decision::Answer(answer) => Err(error(match answer.status().as_u16() {
                401 => ErrorKind::Unauthenticated,
                403 => ErrorKind::Forbidden,
                409 => ErrorKind::Conflict,
                _ => ErrorKind::Unavailable,
            })),
        };
        self.faults.stop_if_ended(self.incarnation).await;
        result
    }
}

#[async_trait]
impl<S: TokenStore> TokenStore for FaultyStore<S> {
    async fn list(&self) -> Result<Vec<Token>> {
        let request = Request::for_tokens("list", None);
        self.call(request, self.store.list()).await
    }

    async fn revoke(&self, token: &Token) -> Result<()> {
        let owner = token.owner().map(|owner| &owner.object);
        let request = Request::for_tokens("delete", owner.or(token.pod()));
        self.call(request, self.store.revoke(token)).await
    }
}
