//! One watch request.

use std::{pin::Pin, time::Duration};

use http::header;
use http_body_util::BodyExt;
use kube_client::client::Body;
use tokio::time::{Instant, Sleep};

use super::{
    Call, Query, ResourceClient,
    access_retry::OnRetry,
    answer::{broken, nonsense},
    classify::classify_event,
    in_time,
    transport::Outgoing,
};
use crate::{
    Error, ErrorKind, Result,
    context::Retry,
    internal::{
        deadline,
        json::{MAX_OBJECT, event::WatchEvent, lines::Lines},
    },
};

/// The watch yields to other tasks after this many bytes of events.
const BYTES_PER_YIELD: usize = 128 << 10;

/// The time limits of one watch request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WatchTimes {
    /// The server is to end the watch after this many seconds.
    pub seconds: u32,
    /// A connection that is still silent this long after the watch should have ended is dead.
    pub slack: Duration,
    pub headers: Duration,
    /// The watch is given up as [`WatchEnd::Idle`] after this long with no byte.
    pub idle: Duration,
}

/// An open watch.
pub(crate) struct Watch<'a> {
    call: Call<'a>,
    body: Body,
    lines: Lines,
    times: WatchTimes,
    /// When the server should end the watch.
    due: Instant,
    alarm: Pin<Box<Sleep>>,
    last_bytes: Instant,
    bytes_since_yield: usize,
}

/// How a watch ended.
#[derive(Debug)]
pub(crate) enum WatchEnd {
    /// The server ended the watch normally.
    Closed,
    /// The watch still had time to run, but a list is needed: the watch has been quiet for too long, has not
    /// delivered a write of ours, or must fill one more cache.
    Idle,
    /// The watch did not end when it should have, and no bytes came.
    Silent(Error),
    /// The connection failed. Another watch can carry on from the last event.
    Broken(Error),
    /// The server reported an error or sent nonsense, so events may be missing.
    Failed(Error),
}

impl ResourceClient {
    /// Opens a watch from `version`. An empty version means the present.
    pub(crate) async fn watch<'a>(
        &'a self,
        namespace: Option<&'a str>,
        query: &Query,
        version: &str,
        times: WatchTimes,
        on_retry: OnRetry<'_>,
    ) -> Result<Watch<'a>> {
        let call = self.endpoint.call("watch", namespace, None);
        let params = query.watch_params().timeout(times.seconds);
        let request = self.endpoint.requests(namespace)?.watch(&params, version);
        let request = Outgoing::new(&call, request)?
            .accepting(query.shape.accept_object())
            // A compressed watch has one gzip member for each event, and kube's decoder stops after the first
            // member.
            .with_header(header::ACCEPT_ENCODING, "identity")
            .retried_by(Retry::Caller);

        let response = in_time(&call, times.headers, self.send(&call, &request, on_retry)).await;
        let response = response.map_err(|error| query.blame(error))?;
        let lifetime = Duration::from_secs(times.seconds.into());
        let first_alarm = times.idle.min(lifetime + times.slack);
        Ok(Watch {
            call,
            body: response.into_body(),
            lines: Lines::default(),
            times,
            due: deadline::after(lifetime),
            alarm: Box::pin(tokio::time::sleep(first_alarm)),
            last_bytes: Instant::now(),
            bytes_since_yield: 0,
        })
    }
}

impl Watch<'_> {
    /// The next event, which is never [`WatchEvent::Error`]. This method is cancel safe.
    pub(crate) async fn next(&mut self) -> Result<WatchEvent<'_>, WatchEnd> {
        if self.bytes_since_yield >= BYTES_PER_YIELD {
            self.bytes_since_yield = 0;
            tokio::task::yield_now().await;
        }
        while !self.lines.has_line() {
            self.receive().await?;
        }
        let line = self.lines.take().unwrap_or_default();
        self.bytes_since_yield += line.len();
        match WatchEvent::parse(line) {
            Ok(WatchEvent::Error(status)) => {
                Err(WatchEnd::Failed(classify_event(&self.call, status)))
            }
            Ok(event) => Ok(event),
            Err(why) => Err(WatchEnd::Failed(nonsense(&self.call, &why))),
        }
    }

    async fn receive(&mut self) -> Result<(), WatchEnd> {
        let frame = tokio::select! {
            biased;
            frame = self.body.frame() => frame,
            () = &mut self.alarm => return self.on_alarm(),
        };
        match frame {
            None if self.lines.is_mid_line() => Err(WatchEnd::Broken(broken(&self.call))),
            None => Err(WatchEnd::Closed),
            Some(Err(error)) => Err(WatchEnd::Broken(broken(&self.call).with_source(error))),
            Some(Ok(frame)) => {
                self.last_bytes = Instant::now();
                let bytes = frame.data_ref().map_or(&[][..], |bytes| bytes);
                let pushed = self.lines.push(bytes, MAX_OBJECT);
                pushed.map_err(|why| WatchEnd::Failed(nonsense(&self.call, &why)))
            }
        }
    }

    fn on_alarm(&mut self) -> Result<(), WatchEnd> {
        let overdue = self.due + self.times.slack;
        if Instant::now() < overdue {
            let idle_left = self.times.idle.saturating_sub(self.last_bytes.elapsed());
            if idle_left.is_zero() {
                return Err(WatchEnd::Idle);
            }
            let next_alarm = deadline::after(idle_left).min(overdue);
            self.alarm.as_mut().reset(next_alarm);
            return Ok(());
        }
        // The watch is alive, but behind a backlog or a proxy that drops `timeoutSeconds`.
        if self.last_bytes > self.due {
            return Err(WatchEnd::Closed);
        }
        let silence = self
            .call
            .error(ErrorKind::Timeout, "the connection went silent");
        Err(WatchEnd::Silent(silence))
    }
}
