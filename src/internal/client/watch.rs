//! One watch request.

use std::{pin::Pin, time::Duration};

use http_body_util::BodyExt;
use kube_client::client::Body;
use tokio::time::{Instant, Sleep};

use super::{Outgoing, Query, ResourceClient, broken, nonsense, refusal::Doubt};
use crate::internal::json::{MAX_OBJECT, event::Event, lines::Lines};
use crate::{
    Error, ErrorKind, Result,
    internal::{
        client::{Call, classify::classify_event},
        deadline,
    },
};

/// Other tasks get a turn after this many bytes of events.
const BYTES_PER_TURN: usize = 128 << 10;

/// An open watch.
pub(crate) struct Watch<'a> {
    call: Call<'a>,
    body: Body,
    lines: Lines,
    /// When the server should end the watch.
    due: Instant,
    /// A little later: a connection that is still silent then is dead.
    overdue: Pin<Box<Sleep>>,
    last_bytes: Instant,
    since_turn: usize,
}

/// How a watch ended.
#[derive(Debug)]
pub(crate) enum WatchEnd {
    /// As agreed.
    Closed,
    /// The connection failed. Another watch can carry on from the last event.
    Broken(Error),
    /// The server reported an error or sent nonsense, so events may be missing.
    Failed(Error),
}

impl ResourceClient {
    /// Opens a watch from `version`, which the server is to end within `lifetime`.
    pub(crate) async fn watch<'a>(
        &'a self,
        namespace: Option<&'a str>,
        query: &Query,
        version: &str,
        lifetime: Duration,
        doubt: Doubt<'_>,
    ) -> Result<Watch<'a>> {
        let call = self.endpoint.call("watch", namespace, None);
        // Jittered, so that the watches of many caches do not all end together.
        let longest = lifetime.as_secs().clamp(1, 3600);
        let seconds = fastrand::u64((longest * 2).div_ceil(3)..=longest);
        let params = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &seconds.to_string()),
        ];
        let path = self.endpoint.query_path(namespace, query, &params)?;
        let request = Outgoing {
            own_backoff: true,
            ..Outgoing::get(path, query.shape.accept_object())
        };
        let response = self
            .in_time(&call, self.send(&call, &request, doubt))
            .await
            .map_err(|error| query.blame(error))?;
        let due = deadline::after(Duration::from_secs(seconds));
        let slack = Duration::from_secs((longest / 6).clamp(2, 30));
        Ok(Watch {
            call,
            body: response.into_body(),
            lines: Lines::default(),
            due,
            overdue: Box::pin(tokio::time::sleep_until(due + slack)),
            last_bytes: Instant::now(),
            since_turn: 0,
        })
    }
}

impl Watch<'_> {
    /// The next event; never [`Event::Error`].
    pub(crate) async fn next(&mut self) -> Result<Event<'_>, WatchEnd> {
        if self.since_turn >= BYTES_PER_TURN {
            self.since_turn = 0;
            tokio::task::yield_now().await;
        }
        while !self.lines.has_line() {
            self.receive().await?;
        }
        let line = self.lines.take().unwrap_or_default();
        self.since_turn += line.len();
        match Event::parse(line) {
            Ok(Event::Error(status)) => Err(WatchEnd::Failed(classify_event(&self.call, status))),
            Ok(event) => Ok(event),
            Err(why) => Err(WatchEnd::Failed(nonsense(&self.call, &why))),
        }
    }

    async fn receive(&mut self) -> Result<(), WatchEnd> {
        let frame = tokio::select! {
            biased;
            frame = self.body.frame() => frame,
            () = &mut self.overdue => return Err(self.overdue()),
        };
        match frame {
            None if self.lines.is_mid_line() => Err(WatchEnd::Broken(broken(&self.call))),
            None => Err(WatchEnd::Closed),
            Some(Err(error)) => Err(WatchEnd::Broken(broken(&self.call).with_source(error))),
            Some(Ok(frame)) => {
                self.last_bytes = Instant::now();
                let bytes = frame.data_ref().map_or(&[][..], |bytes| bytes);
                self.lines
                    .push(bytes, MAX_OBJECT)
                    .map_err(|why| WatchEnd::Failed(nonsense(&self.call, &why)))
            }
        }
    }

    fn overdue(&self) -> WatchEnd {
        if self.last_bytes > self.due {
            // Alive, but behind a backlog or a proxy that drops `timeoutSeconds`.
            return WatchEnd::Closed;
        }
        WatchEnd::Broken(
            self.call
                .error(ErrorKind::Timeout, "the connection went silent"),
        )
    }
}
