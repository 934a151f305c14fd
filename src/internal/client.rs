//! Every request to the API server: strict reads, conditional writes, deadlines.
//!
//! kube builds the requests. They are sent and read here, because `Api` takes any 404 for "absent",
//! sets no deadline, holds a whole list in memory, and logs a body that does not decode.

pub(crate) mod access_retry;
mod answer;
mod call;
pub(crate) mod classify;
mod endpoint;
mod from_kube;
mod list;
mod offline;
mod query;
mod transport;
mod versions;
mod watch;
pub(crate) mod write;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::Response;
use kube_client::{api::GetParams, client::Body};
use serde::de::DeserializeOwned;

pub use self::offline::offline_client;
use self::{access_retry::OnRetry, transport::Outgoing};
pub(crate) use self::{
    call::Call,
    endpoint::Endpoint,
    list::Items,
    query::{Query, Shape, UNFINISHED},
    versions::LiveVersions,
    watch::{Watch, WatchEnd, WatchTimes},
};
use crate::{
    Access, Context, Error, ErrorKind, Result,
    internal::{deadline, json::MAX_OBJECT, names},
};

/// How long a request may take unless the user says otherwise.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);

/// A client for one resource. Its reads are live and consistent.
#[derive(Clone)]
pub(crate) struct ResourceClient {
    pub context: Context,
    pub endpoint: Endpoint,
    pub timeout: Duration,
    needs: Option<Arc<Needs>>,
}

/// All the permissions that the client's owner needs. They are added to the RBAC manifest of a `Forbidden` error.
struct Needs {
    access: Vec<Access>,
    /// If this is false, the permissions are needed in the namespace of the request.
    is_cluster_wide: bool,
}

impl ResourceClient {
    pub(crate) fn new(context: &Context, endpoint: Endpoint) -> Self {
        Self {
            context: context.clone(),
            endpoint,
            timeout: DEFAULT_TIMEOUT,
            needs: None,
        }
    }

    /// A client for another resource, with the same context and timeout.
    pub(crate) fn sibling(&self, endpoint: Endpoint) -> Self {
        Self::new(&self.context, endpoint).with_timeout(self.timeout)
    }

    pub(crate) fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Makes the manifest in each `Forbidden` error grant all of `access`, so that applying the
    /// manifest once is enough.
    pub(crate) fn needing(self, access: Vec<Access>, is_cluster_wide: bool) -> Self {
        Self {
            needs: Some(Arc::new(Needs {
                access,
                is_cluster_wide,
            })),
            ..self
        }
    }

    /// A consistent read. `None` only if the API server itself says that this object does not exist.
    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        namespace: Option<&str>,
        name: &str,
        shape: Shape,
    ) -> Result<Option<T>> {
        names::segment(name)?;
        let call = self.endpoint.call("get", namespace, Some(name));
        let request = self
            .endpoint
            .requests(namespace)?
            .get(name, &GetParams::default());
        let request = Outgoing::new(&call, request)?.accepting(shape.accept_object());
        match self.exchange(&call, &request).await {
            Ok(body) => answer::decode_named(&call, &body).map(Some),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Reads something that is not an object, such as a discovery document.
    pub(crate) async fn get_path<T: DeserializeOwned>(&self, path: String) -> Result<T> {
        let call = self.endpoint.call("get", None, None);
        // The public keys have a media type of their own, and asking for JSON alone gets a 406.
        let request = Outgoing::get(&call, &path)?.accepting("application/json, */*");
        let body = self.exchange(&call, &request).await?;
        answer::decode(&call, &body)
    }

    /// Sends a request and reads the whole answer, within the timeout.
    async fn exchange(&self, call: &Call<'_>, request: &Outgoing) -> Result<Bytes> {
        let exchange = async {
            let response = self.send(call, request, &access_retry::ignore).await?;
            answer::read(call, response, MAX_OBJECT).await
        };
        // This and `send` are boxed. Inlined at every call, they would make our users' futures huge.
        Box::pin(in_time(call, self.timeout, exchange)).await
    }

    /// Sends a request. A 401, a 403 or a "not served" is retried before it is returned (`access_retry.rs`).
    async fn send(
        &self,
        call: &Call<'_>,
        request: &Outgoing,
        on_retry: OnRetry<'_>,
    ) -> Result<Response<Body>> {
        let attempt = || async {
            let response = request.send(&self.context, call).await?;
            answer::success(call, response).await
        };
        let response = Box::pin(access_retry::retry_before_reporting(
            self, on_retry, attempt,
        ))
        .await;
        response.map_err(|error| {
            let Some(needs) = &self.needs else {
                return error;
            };
            let namespace = call.namespace.filter(|_| !needs.is_cluster_wide);
            error.also_missing(needs.access.iter().map(|it| it.clone().in_scope(namespace)))
        })
    }
}

async fn in_time<T>(
    call: &Call<'_>,
    timeout: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let outcome = deadline::before(deadline::after(timeout), work).await;
    outcome.unwrap_or_else(|| Err(timed_out(call, timeout)))
}

fn timed_out(call: &Call<'_>, timeout: Duration) -> Error {
    call.error(ErrorKind::Timeout, &format!("no answer within {timeout:?}"))
}
