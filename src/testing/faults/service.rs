//! The tower service behind [`Faults`].

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Bytes, BytesMut};
use futures::{FutureExt, future::BoxFuture};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use parking_lot::Mutex;
use tower::{BoxError, Layer, Service, ServiceExt};

use super::{Fault, Faults, Request, Verdict};

type Boxed = UnsyncBoxBody<Bytes, BoxError>;

/// The service that the [`Faults`] layer makes.
#[derive(Debug)]
pub struct FaultService<S> {
    faults: Faults,
    /// Shared, since a delayed request calls it later, and kube's own stack cannot be cloned.
    inner: Arc<tokio::sync::Mutex<S>>,
}

impl<S> Layer<S> for Faults {
    type Service = FaultService<S>;

    fn layer(&self, inner: S) -> FaultService<S> {
        FaultService {
            faults: self.clone(),
            inner: Arc::new(tokio::sync::Mutex::new(inner)),
        }
    }
}

impl<S, In, Out> Service<http::Request<In>> for FaultService<S>
where
    S: Service<
            http::Request<In>,
            Response = http::Response<Out>,
            Error: Into<BoxError>,
            Future: Send,
        > + Send
        + 'static,
    In: Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = http::Response<Pin<Box<dyn Body<Data = Bytes, Error = BoxError> + Send>>>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, outgoing: http::Request<In>) -> Self::Future {
        let (faults, inner) = (self.faults.clone(), self.inner.clone());
        let request = Request::parse(outgoing.method(), outgoing.uri());
        let send = async move {
            let sent = inner
                .lock()
                .await
                .ready()
                .await
                .map_err(Into::into)?
                .call(outgoing);
            Ok::<_, BoxError>(
                sent.await
                    .map_err(Into::into)?
                    .map(|body| body.map_err(Into::into).boxed_unsync()),
            )
        };
        async move {
            let response = match faults.intercept(&request).await {
                Verdict::Send => faults.track(send).await?,
                Verdict::SendAndLose => return faults.track(send).await.and(Err(reset())),
                Verdict::Answer(answer) => answer.map(|text| {
                    Full::from(text)
                        .map_err(|never: Infallible| match never {})
                        .boxed_unsync()
                }),
            };
            Ok(response.map(|body| Box::pin(FaultyBody::new(faults, request, body)) as _))
        }
        .boxed()
    }
}

fn reset() -> BoxError {
    io::Error::new(
        io::ErrorKind::ConnectionReset,
        "injected fault: connection reset",
    )
    .into()
}

struct FaultyBody {
    faults: Faults,
    request: Request,
    inner: Boxed,
    waker: Arc<Mutex<Option<Waker>>>,
    /// Each rule is asked once about this request.
    matched: HashMap<usize, bool>,
    /// The start of a watch event. Events pass whole, so that dropping some leaves the rest intact.
    partial: BytesMut,
}

impl FaultyBody {
    fn new(faults: Faults, request: Request, inner: Boxed) -> Self {
        let waker = Arc::default();
        let mut state = faults.0.lock();
        state.bodies.retain(|body| body.strong_count() > 0);
        state.bodies.push(Arc::downgrade(&waker));
        drop(state);
        Self {
            faults,
            request,
            inner,
            waker,
            matched: HashMap::new(),
            partial: BytesMut::new(),
        }
    }

    fn fault(&mut self) -> Option<Fault> {
        self.faults
            .0
            .lock()
            .rules
            .iter_mut()
            .filter(|rule| rule.fault.hits_the_body())
            .find_map(|rule| {
                let ask = || {
                    (rule.matches)(&self.request)
                        .then(|| rule.tally.hits.send_modify(|hits| *hits += 1))
                        .is_some()
                };
                self.matched
                    .entry(rule.id)
                    .or_insert_with(ask)
                    .then(|| rule.fault.clone())
            })
    }
}

impl Body for FaultyBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        *self.waker.lock() = Some(cx.waker().clone());
        loop {
            let dropping = match self.fault() {
                Some(Fault::HoldEvents) => return Poll::Pending,
                Some(Fault::CutEvents) => return Poll::Ready(Some(Err(reset()))),
                fault => fault.is_some(),
            };
            match ready!(Pin::new(&mut self.inner).poll_frame(cx)) {
                Some(Ok(frame)) if self.request.verb == "watch" => self
                    .partial
                    .extend_from_slice(frame.data_ref().map_or(&[], |it| it)),
                None if !self.partial.is_empty() => {
                    return Poll::Ready(Some(Ok(Frame::data(self.partial.split().freeze()))));
                }
                other => return Poll::Ready(other),
            }
            let whole = memchr::memrchr(b'\n', &self.partial).map_or(0, |end| end + 1);
            let events = self.partial.split_to(whole).freeze();
            if !dropping && !events.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(events))));
            }
        }
    }
}
