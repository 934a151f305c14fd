//! A request that did not succeed, and what it may have done.

use std::error::Error as StdError;

use super::RemoteServer;
use crate::{Error, ErrorKind, internal::text::excerpt};

/// How much of an answer a message quotes, in characters.
const QUOTED: usize = 300;

/// What a request that failed has done on the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestEffect {
    /// The request has done nothing, so sending it again is safe.
    None,
    Unknown,
}

/// An error, with what its caller needs in order to decide what to do next.
#[derive(Debug)]
pub(crate) struct RequestFailure {
    pub error: Error,
    pub effect: RequestEffect,
    /// The status code and the text of the answer, if there was one. The text holds no secret.
    answer: Option<(u16, String)>,
}

impl RequestFailure {
    pub(crate) fn new(error: Error, effect: RequestEffect) -> Self {
        Self {
            error,
            effect,
            answer: None,
        }
    }

    pub(crate) fn not_sent(error: Error) -> Self {
        Self::new(error, RequestEffect::None)
    }

    pub(crate) fn code(&self) -> Option<u16> {
        self.answer.as_ref().map(|(code, _)| *code)
    }

    /// Whether there was an answer, and it contains these words.
    pub(crate) fn says(&self, words: &str) -> bool {
        let answer = self.answer.as_ref();
        answer.is_some_and(|(_, text)| text.contains(words))
    }

    /// The error. If permission was denied, its message ends with `advice`.
    pub(crate) fn if_forbidden(self, advice: &str) -> Error {
        if self.error.kind() != ErrorKind::Forbidden {
            return self.error;
        }
        let message = format!("{}; {advice}", self.error.message());
        Error::new(ErrorKind::Forbidden, message)
    }
}

impl RemoteServer {
    /// The failure for an answer with an error code. The text of the answer must hold no secret.
    pub(crate) fn answered(
        &self,
        what: &str,
        (code, text): (u16, String),
        kind: ErrorKind,
        meaning: &str,
        effect: RequestEffect,
    ) -> RequestFailure {
        let why = format!("{meaning} ({code}: {})", excerpt(&text, QUOTED));
        RequestFailure {
            error: self.error(kind, what, &why),
            effect,
            answer: Some((code, text)),
        }
    }

    /// The failure for a request that got no answer at all.
    pub(super) fn unanswered(
        &self,
        what: &str,
        error: hyper_util::client::legacy::Error,
    ) -> RequestFailure {
        let effect = if error.is_connect() {
            RequestEffect::None
        } else {
            RequestEffect::Unknown
        };
        let (kind, why) = match tls_error(&error) {
            Some(rustls::Error::AlertReceived(_)) => (
                ErrorKind::Unauthenticated,
                "the server rejected the TLS handshake; does it require a client certificate?",
            ),
            Some(_) => (
                ErrorKind::Rejected,
                "TLS failed; check the scheme, the CA and the server name",
            ),
            None => (ErrorKind::Unavailable, "the connection failed"),
        };
        RequestFailure::new(self.error(kind, what, why).with_source(error), effect)
    }

    /// The failure for an answer whose body could not be read to its end.
    pub(crate) fn broke_off(
        &self,
        what: &str,
        cause: impl Into<Box<dyn StdError + Send + Sync>>,
    ) -> RequestFailure {
        let error = self.error(ErrorKind::Unavailable, what, "the answer broke off");
        RequestFailure::new(error.with_source(cause), RequestEffect::Unknown)
    }
}

/// The TLS error among the causes of `error`, if there is one.
fn tls_error<'a>(mut error: &'a (dyn StdError + 'static)) -> Option<&'a rustls::Error> {
    // The walk is bounded, in case a chain of sources is a cycle.
    for _ in 0..32 {
        if let Some(tls) = error.downcast_ref() {
            return Some(tls);
        }
        // An `io::Error` hides what it wraps from `source()`.
        error = match error.downcast_ref::<std::io::Error>() {
            Some(io) => io.get_ref()?,
            None => error.source()?,
        };
    }
    None
}
