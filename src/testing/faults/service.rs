//! The tower service behind [`Faults`].

use std::{
    convert::Infallible,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http::Response;
use http_body::Body;
use http_body_util::{BodyExt, Full};
use kube_client::Client;
use tower::{BoxError, Layer, Service, ServiceExt};

use super::{
    Decision, Faults, Incarnation, Request,
    body::{BoxBody, FaultyBody, connection_reset},
};

type Sending = BoxFuture<'static, Result<Response<BoxBody>, BoxError>>;

/// The service that the [`Faults`] layer makes.
pub struct FaultService<S> {
    faults: Faults,
    incarnation: Incarnation,
    /// It is shared because a delayed request calls it later, and kube's stack cannot be cloned.
    inner: Arc<tokio::sync::Mutex<S>>,
    /// A client that bypasses the faults, with which the explorer checks on a watch.
    direct: Option<Client>,
}

impl<S> FaultService<S> {
    pub(super) fn new(faults: &Faults, inner: S, direct: Option<Client>) -> Self {
        Self {
            faults: faults.clone(),
            incarnation: faults.incarnation(),
            inner: Arc::new(tokio::sync::Mutex::new(inner)),
            direct,
        }
    }
}

impl<S> Layer<S> for Faults {
    type Service = FaultService<S>;

    fn layer(&self, inner: S) -> FaultService<S> {
        FaultService::new(self, inner, None)
    }
}

impl<S, In, Out> Service<http::Request<In>> for FaultService<S>
where
    S: Service<http::Request<In>, Response = Response<Out>, Error: Into<BoxError>, Future: Send>
        + Send
        + 'static,
    In: Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Pin<Box<dyn Body<Data = Bytes, Error = BoxError> + Send>>>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, outgoing: http::Request<In>) -> Self::Future {
        let faults = self.faults.clone();
        let incarnation = self.incarnation;
        let inner = self.inner.clone();
        let direct = self.direct.clone();
        let request = Request::parse(outgoing.method(), outgoing.uri());
        // A client may be for another server than Kubernetes, which only its requests show.
        if let (Some(recorder), Some(direct)) = (&faults.recorder, &direct)
            && !request.collection().version.is_empty()
        {
            recorder.history.offer_client(direct);
        }
        let drivers = crate::Context::drivers_behind(&outgoing);
        let is_current = faults.recorder.is_some() && faults.incarnation() == incarnation;
        if let Some(drivers) = drivers.filter(|_| is_current) {
            faults.add_drivers(drivers);
        }
        let send: Sending = Box::pin(async move {
            // The lock is released before the answer comes, so that requests run side by side.
            let sent = {
                let mut inner = inner.lock().await;
                inner.ready().await.map_err(Into::into)?.call(outgoing)
            };
            let response = sent.await.map_err(Into::into)?;
            Ok(response.map(|body| body.map_err(Into::into).boxed_unsync()))
        });
        async move {
            let result = match faults.intercept(&request, incarnation).await {
                Decision::Send => serve(&faults, &request, send).await,
                Decision::SendLast(_crash) => serve(&faults, &request, send).await,
                Decision::SendAndLose => {
                    let served = serve(&faults, &request, send).await;
                    served.and(Err(connection_reset()))
                }
                Decision::Break => Err(connection_reset()),
                Decision::Answer(answer) => Ok(answer.map(|text| whole(text.into()))),
            };
            faults.stop_if_ended(incarnation).await;
            let wrap = |body| FaultyBody::new(faults, incarnation, request, direct, body);
            Ok(result?.map(|body| Box::pin(wrap(body)) as _))
        }
        .boxed()
    }
}

/// Sends a request on, and adds a write to the history if one is kept.
async fn serve(
    faults: &Faults,
    request: &Request,
    send: Sending,
) -> Result<Response<BoxBody>, BoxError> {
    let in_flight = faults.track(request);
    let Some(recorder) = faults.recorder.clone().filter(|_| request.is_write()) else {
        return send.await;
    };
    let request = request.clone();
    // The write has a task of its own, so that the history learns what came of it even if the
    // operator crashes or gives up meanwhile.
    let write = tokio::spawn(async move {
        let _in_flight = in_flight;
        let response = send.await?;
        // The body of an upgraded connection, such as that of an exec, is no answer to wait for.
        if !response.status().is_success() {
            recorder.record_failure(&request, response.status());
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = body.collect().await?.to_bytes();
        recorder.record(&request, head.status, &body).await;
        Ok(Response::from_parts(head, whole(body)))
    });
    write.await?
}

fn whole(bytes: Bytes) -> BoxBody {
    Full::new(bytes)
        .map_err(|never: Infallible| match never {})
        .boxed_unsync()
}

impl<S: fmt::Debug> fmt::Debug for FaultService<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FaultService")
            .field("faults", &self.faults)
            .field("inner", &self.inner)
            .finish_non_exhaustive()
    }
}
