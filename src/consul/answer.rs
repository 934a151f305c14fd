//! The one place that turns Consul's refusals into errors.
//!
//! Consul answers 500 to most things, so its words count for more than its status code. They are
//! matched by substring, because each server that forwards a request puts its own words in front.

use std::error::Error as StdError;

use super::Consul;
use crate::{Error, ErrorKind, internal::text::excerpt};

/// How much of an answer a message quotes, in characters.
const QUOTED: usize = 300;

/// The agent has no server that could take the request.
const SERVERS_NOT_READY: &[&str] = &[
    "legacy mode",
    "must be bootstrapped",
    "No cluster leader",
    "No known Consul servers",
    "rpc error getting client",
];

const DATACENTER_OUT_OF_REACH: &[&str] = &[
    "No path to datacenter",
    "Remote DC has no server currently reachable",
];

/// A login makes Consul create a TokenReview and read the service account, before it makes a token.
/// It passes on the error of either request.
const KUBERNETES_FAILED: &[&str] = &["tokenreviews", "annotation lookup failed"];

/// The JWT does not parse, or the TokenReview says that it is not valid.
const JWT_REFUSED: &[&str] = &[
    ": lookup failed",
    "invalid bearer token",
    "square/go-jose",
    "go-jose/go-jose",
];

/// What a request that failed has done on the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    /// It has done nothing, so sending it again is safe.
    None,
    Unknown,
}

/// An error, with what its caller needs in order to decide what to do next.
#[derive(Debug)]
pub(super) struct Failure {
    pub error: Error,
    pub effect: Effect,
    /// The status code and the words of the answer, if there was one. They hold no secret.
    answer: Option<(u16, String)>,
}

impl Failure {
    pub(super) fn new(error: Error, effect: Effect) -> Self {
        Self {
            error,
            effect,
            answer: None,
        }
    }

    pub(super) fn code(&self) -> Option<u16> {
        self.answer.as_ref().map(|(code, _)| *code)
    }

    /// Whether Consul does not know a token: the caller's own, or the one that it asked about.
    pub(super) fn is_acl_not_found(&self) -> bool {
        self.says("ACL not found")
    }

    /// Whether this is how Consul, from 1.15 on, answers the delete of a token that it cannot find.
    pub(super) fn is_nothing_to_delete(&self) -> bool {
        self.says("Cannot find token to delete")
    }

    /// The error. If permission was denied, it says that the token needs this level of `acl`.
    pub(super) fn needing_acl(self, level: &str) -> Error {
        if self.error.kind() != ErrorKind::Forbidden {
            return self.error;
        }
        let denied = self.error.message();
        let message = format!("{denied}; the token needs acl = \"{level}\"");
        Error::new(ErrorKind::Forbidden, message)
    }

    fn says(&self, words: &str) -> bool {
        self.answer
            .as_ref()
            .is_some_and(|(_, text)| text.contains(words))
    }
}

/// The failure for an answer other than `200 OK`. `text` must hold no secret.
pub(super) fn classify(consul: &Consul, what: &str, code: u16, text: String) -> Failure {
    let (kind, meaning, effect) = match refusal(code, text.trim()) {
        Some((kind, meaning)) => (kind, meaning, Effect::None),
        None if matches!(code, 408 | 504) => (ErrorKind::Timeout, "timed out", Effect::Unknown),
        None => (ErrorKind::Unavailable, "the server failed", Effect::Unknown),
    };
    let why = format!("{meaning} ({code}: {})", excerpt(&text, QUOTED));
    Failure {
        error: consul.error(kind, what, &why),
        effect,
        answer: Some((code, text)),
    }
}

/// The kind and the meaning of an answer that shows that nothing was done.
fn refusal(code: u16, text: &str) -> Option<(ErrorKind, &'static str)> {
    use ErrorKind::{Forbidden, Invalid, NotServed, Rejected, Unauthenticated, Unavailable};
    let says = |words: &str| text.contains(words);
    let says_any = |phrases: &[&str]| phrases.iter().any(|words| says(words));
    // A bare "Unauthorized" is the API server's answer to the auth method's own JWT.
    let kubernetes_failed = says_any(KUBERNETES_FAILED) || text.ends_with("Unauthorized");
    // Consul's own storage errors also say "lookup failed", but always name what was looked up.
    let jwt_refused = says_any(JWT_REFUSED) || text.starts_with("lookup failed");

    Some(match code {
        _ if says("ACL support disabled") => (NotServed, "ACLs are turned off"),
        _ if says_any(SERVERS_NOT_READY) => (Unavailable, "the servers are not ready"),
        _ if says_any(DATACENTER_OUT_OF_REACH) => {
            (Unavailable, "the datacenter is unknown or cut off")
        }
        403 | 500 if says("ACL not found") => {
            (Unauthenticated, "the token or auth method is unknown")
        }
        403 | 500 if says("Permission denied") => (Forbidden, "permission denied"),
        500 if kubernetes_failed => (Unavailable, "Consul could not ask Kubernetes"),
        500 if jwt_refused => (Unauthenticated, "the auth method does not accept the JWT"),
        500 | 503 if says("rate limit exceeded") => (Unavailable, "rate limited"),
        429 => (Unavailable, "rate limited"),
        401 => (Unauthenticated, "the credentials are not accepted"),
        400 => (Invalid, "the request is not valid here"),
        300..=399 | 404 | 405 => (NotServed, "not found; is this Consul's HTTP API?"),
        408 => return None,
        402..=499 => (Rejected, "refused"),
        _ => return None,
    })
}

/// The failure for a request that got no answer at all.
pub(super) fn unanswered(
    consul: &Consul,
    what: &str,
    error: hyper_util::client::legacy::Error,
) -> Failure {
    let effect = if error.is_connect() {
        Effect::None
    } else {
        Effect::Unknown
    };
    let (kind, why) = match tls_error(&error) {
        Some(rustls::Error::AlertReceived(_)) => (
            ErrorKind::Unauthenticated,
            "the agent refused TLS; does it want a client certificate?",
        ),
        Some(_) => (
            ErrorKind::Rejected,
            "TLS failed; check the scheme, the CA and the server name",
        ),
        None => (ErrorKind::Unavailable, "the connection failed"),
    };
    Failure::new(consul.error(kind, what, why).with_source(error), effect)
}

/// The failure for an answer whose body could not be read to its end.
pub(super) fn broke_off(
    consul: &Consul,
    what: &str,
    cause: impl Into<Box<dyn StdError + Send + Sync>>,
) -> Failure {
    let error = consul.error(ErrorKind::Unavailable, what, "the answer broke off");
    Failure::new(error.with_source(cause), Effect::Unknown)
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
