//! The body of an answer, which a fault may hold, drop or cut.

use std::{
    collections::HashMap,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Bytes, BytesMut};
use http_body::{Body, Frame};
use http_body_util::combinators::UnsyncBoxBody;
use kube_client::Client;
use parking_lot::Mutex;
use tower::BoxError;

use super::{Fault, Faults, Incarnation, Request, watches::FollowedWatch};

pub(super) type BoxBody = UnsyncBoxBody<Bytes, BoxError>;

type NextFrame = Option<Result<Frame<Bytes>, BoxError>>;

/// The part of a body that [`Faults`] can reach. Its holder never locks the faults' state.
pub(super) struct Flow {
    pub waker: Option<Waker>,
    /// It is set for a watch that the explorer follows.
    pub watch: Option<FollowedWatch>,
}

pub(super) struct FaultyBody {
    faults: Faults,
    incarnation: Incarnation,
    request: Request,
    /// It is `None` once the server's body has ended.
    inner: Option<BoxBody>,
    /// The error with which the server's body ended. It comes after any lagging events.
    error: Option<BoxError>,
    flow: Arc<Mutex<Flow>>,
    /// What each rule said, by its id. A matcher may count, so it is asked only once.
    matched: HashMap<usize, bool>,
    /// The start of a watch event. Events pass whole, so that dropping some leaves the rest intact.
    partial: BytesMut,
}

pub(super) fn connection_reset() -> BoxError {
    let message = "injected fault: connection reset";
    io::Error::new(io::ErrorKind::ConnectionReset, message).into()
}

impl FaultyBody {
    pub(super) fn new(
        faults: Faults,
        incarnation: Incarnation,
        request: Request,
        direct: Option<Client>,
        inner: BoxBody,
    ) -> Self {
        let mut flow = Flow {
            waker: None,
            watch: None,
        };
        if faults.recorder.is_some() && request.verb() == "watch" {
            flow.watch = Some(FollowedWatch::new(request.clone(), direct));
        }
        let flow = Arc::new(Mutex::new(flow));
        {
            let mut state = faults.state.lock();
            state.bodies.retain(|body| body.strong_count() > 0);
            state.bodies.push(Arc::downgrade(&flow));
        }
        Self {
            faults,
            incarnation,
            request,
            inner: Some(inner),
            error: None,
            flow,
            matched: HashMap::new(),
            partial: BytesMut::new(),
        }
    }

    /// The oldest fault that applies to this body now.
    fn fault(&mut self) -> Option<Fault> {
        let rules = self.faults.state.lock().rules.clone();
        for rule in rules {
            let Some(fault) = rule.body_fault() else {
                continue;
            };
            let matched = self.matched.entry(rule.id).or_insert_with(|| {
                let matched = rule.matches(&self.request);
                if matched {
                    rule.hit();
                }
                matched
            });
            if *matched {
                return Some(fault.clone());
            }
        }
        None
    }

    /// The next event of a followed watch, unless a lag keeps it back.
    fn next_queued(&self) -> Option<Bytes> {
        let mut state = self.faults.state.lock();
        let mut flow = self.flow.lock();
        let event = flow.watch.as_mut()?.pop(state.lag.as_ref())?;
        if event.is_news {
            state.activity.note_event();
        }
        Some(event.line)
    }

    /// What is left to give once the server's body has ended.
    fn finish(&mut self) -> Poll<NextFrame> {
        let mut flow = self.flow.lock();
        if flow.watch.as_ref().is_some_and(|it| it.backlog() > 0) {
            return Poll::Pending;
        }
        flow.watch = None;
        if let Some(error) = self.error.take() {
            return Poll::Ready(Some(Err(error)));
        }
        if self.partial.is_empty() {
            return Poll::Ready(None);
        }
        Poll::Ready(Some(Ok(Frame::data(self.partial.split().freeze()))))
    }

    /// Adds some bytes of a watch, and takes out the events that are whole now.
    fn whole_events(&mut self, frame: &Frame<Bytes>) -> Bytes {
        let Some(data) = frame.data_ref() else {
            return Bytes::new();
        };
        let start = self.partial.len();
        self.partial.extend_from_slice(data);
        match memchr::memrchr(b'\n', data) {
            Some(newline) => self.partial.split_to(start + newline + 1).freeze(),
            None => Bytes::new(),
        }
    }
}

impl Body for FaultyBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        // The waker is stored first, so that no change to the faults from here on is missed.
        self.flow.lock().waker = Some(cx.waker().clone());
        loop {
            if self.faults.incarnation() != self.incarnation {
                // The reader has crashed. Its connection closes, and it hears nothing more.
                self.inner = None;
                self.flow.lock().watch = None;
                return Poll::Pending;
            }
            let fault = self.fault();
            if let Some(watch) = &mut self.flow.lock().watch {
                watch.has_fault = fault.is_some();
            }
            let dropping = match fault {
                Some(Fault::HoldEvents) => return Poll::Pending,
                Some(Fault::CutEvents) => return Poll::Ready(Some(Err(connection_reset()))),
                fault => fault.is_some(),
            };
            if let Some(event) = self.next_queued() {
                return Poll::Ready(Some(Ok(Frame::data(event))));
            }

            let Some(inner) = &mut self.inner else {
                return self.finish();
            };
            let frame = match ready!(Pin::new(inner).poll_frame(cx)) {
                Some(Ok(frame)) if self.request.verb() == "watch" => frame,
                Some(Ok(frame)) => {
                    if !self.request.is_heartbeat() {
                        self.faults.state.lock().activity.note();
                    }
                    return Poll::Ready(Some(Ok(frame)));
                }
                end => {
                    self.inner = None;
                    self.error = end.and_then(Result::err);
                    continue;
                }
            };
            let events = self.whole_events(&frame);
            if dropping || events.is_empty() {
                continue;
            }
            match &mut self.flow.lock().watch {
                Some(watch) => watch.push(&events),
                None => return Poll::Ready(Some(Ok(Frame::data(events)))),
            }
        }
    }
}
