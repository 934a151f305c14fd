//! The one place that turns Consul's refusals into errors.

use std::error::Error as StdError;

use super::Consul;
use crate::{Error, ErrorKind, internal::text::excerpt};

/// Whether a failed request may have had its effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    NotDone,
    Unknown,
}

#[derive(Debug)]
pub(super) struct Failure {
    pub error: Error,
    pub fate: Fate,
    /// The status and the words of the answer, with no secret in them.
    answer: Option<(u16, String)>,
}

impl Failure {
    pub(super) fn new(error: Error, fate: Fate) -> Self {
        Self {
            error,
            fate,
            answer: None,
        }
    }

    /// By substring: a forwarded request puts `rpc error making call:` in front.
    pub(super) fn says(&self, words: &str) -> bool {
        self.answer
            .as_ref()
            .is_some_and(|(_, text)| text.contains(words))
    }

    pub(super) fn code(&self) -> Option<u16> {
        self.answer.as_ref().map(|(code, _)| *code)
    }

    pub(super) fn is_acl_not_found(&self) -> bool {
        self.says("ACL not found")
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

pub(super) fn classify<'a>(
    consul: &Consul,
    what: &str,
    code: u16,
    body: &[u8],
    secrets: impl Iterator<Item = &'a str>,
) -> Failure {
    let body = String::from_utf8_lossy(body).into_owned();
    let text = excerpt(
        &secrets
            .filter(|it| !it.is_empty())
            .fold(body, |text, it| text.replace(it, "[redacted]")),
        300,
    );
    let says = |words: &str| text.contains(words);
    let (kind, fate, meaning) = match code {
        _ if says("ACL support disabled") => {
            (ErrorKind::NotServed, Fate::NotDone, "ACLs are turned off")
        }
        _ if says("legacy mode") || says("No cluster leader") || says("must be bootstrapped") => (
            ErrorKind::Unavailable,
            Fate::NotDone,
            "the servers are not ready",
        ),
        _ if says("No path to datacenter") => (
            ErrorKind::Unavailable,
            Fate::NotDone,
            "the datacenter is unknown or cut off",
        ),
        403 | 500 if says("ACL not found") => (
            ErrorKind::Unauthenticated,
            Fate::NotDone,
            "the token or auth method is unknown",
        ),
        403 | 500 if says("Permission denied") => {
            (ErrorKind::Forbidden, Fate::NotDone, "permission denied")
        }
        // Consul passes on the verdict of the token review as an internal error.
        500 if says("lookup failed")
            || says("invalid bearer token")
            || says("square/go-jose")
            || says("go-jose/go-jose") =>
        {
            (
                ErrorKind::Unauthenticated,
                Fate::NotDone,
                "the auth method does not accept the JWT",
            )
        }
        401 => (
            ErrorKind::Unauthenticated,
            Fate::NotDone,
            "the credentials are not accepted",
        ),
        400 => (
            ErrorKind::Invalid,
            Fate::NotDone,
            "the request is not valid here",
        ),
        300..=399 | 404 | 405 => (
            ErrorKind::NotServed,
            Fate::NotDone,
            "not found; is this Consul's HTTP API?",
        ),
        429 => (ErrorKind::Unavailable, Fate::NotDone, "rate limited"),
        408 | 504 => (ErrorKind::Timeout, Fate::Unknown, "timed out"),
        402..=499 => (ErrorKind::Rejected, Fate::NotDone, "refused"),
        _ => (ErrorKind::Unavailable, Fate::Unknown, "the server failed"),
    };
    Failure {
        error: consul.error(kind, what, &format!("{meaning} ({code}: {text})")),
        fate,
        answer: Some((code, text)),
    }
}

pub(super) fn unanswered(
    consul: &Consul,
    what: &str,
    error: hyper_util::client::legacy::Error,
) -> Failure {
    let fate = if error.is_connect() {
        Fate::NotDone
    } else {
        Fate::Unknown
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
    Failure::new(consul.error(kind, what, why).with_source(error), fate)
}

fn tls_error<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a rustls::Error> {
    // An `io::Error` hides what it wraps from `source()`.
    let inner = |error: &&'a (dyn StdError + 'static)| match error.downcast_ref::<std::io::Error>()
    {
        Some(io) => io.get_ref().map(|inner| inner as &(dyn StdError + 'static)),
        None => (*error).source(),
    };
    std::iter::successors(Some(error), inner)
        .take(32)
        .find_map(<dyn StdError>::downcast_ref)
}
