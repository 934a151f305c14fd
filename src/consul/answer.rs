//! The one place that turns Consul's error answers into errors.
//!
//! Consul answers most failures with a 500, so the text of the answer matters more than the status
//! code. The text is matched by substring, because each server that forwards a request adds a
//! prefix.

use super::Consul;
use crate::{
    Error, ErrorKind,
    internal::http::{RequestEffect, RequestFailure},
};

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

/// During a login, Consul creates a TokenReview and reads the service account before it makes a
/// token. These phrases show that one of those two requests failed.
const KUBERNETES_FAILED: &[&str] = &["tokenreviews", "annotation lookup failed"];

/// The JWT does not parse, or the TokenReview says that it is not valid.
const JWT_INVALID: &[&str] = &[
    ": lookup failed",
    "invalid bearer token",
    "square/go-jose",
    "go-jose/go-jose",
];

impl RequestFailure {
    /// Whether Consul does not know a token: either the caller's token, or the token that the
    /// caller asked about.
    pub(super) fn is_acl_not_found(&self) -> bool {
        self.says("ACL not found")
    }

    /// Whether this is how Consul, from 1.15 on, answers the delete of a token that it cannot find.
    pub(super) fn is_nothing_to_delete(&self) -> bool {
        self.says("Cannot find token to delete")
    }

    /// The error. If permission was denied, the message adds that the token needs this level of
    /// `acl`.
    pub(super) fn needing_acl(self, level: &str) -> Error {
        self.if_forbidden(&format!("the token needs acl = \"{level}\""))
    }
}

/// The failure for an answer other than `200 OK`. `text` must hold no secret.
pub(super) fn classify(consul: &Consul, what: &str, code: u16, text: String) -> RequestFailure {
    let (kind, meaning, effect) = match not_carried_out(code, text.trim()) {
        Some((kind, meaning)) => (kind, meaning, RequestEffect::None),
        None if matches!(code, 408 | 504) => {
            (ErrorKind::Timeout, "timed out", RequestEffect::Unknown)
        }
        None => (
            ErrorKind::Unavailable,
            "the server failed",
            RequestEffect::Unknown,
        ),
    };
    let answer = (code, text);
    consul
        .0
        .server
        .answered(what, answer, kind, meaning, effect)
}

/// If the answer shows that Consul did not carry out the request, returns the error kind and an
/// explanation.
fn not_carried_out(code: u16, text: &str) -> Option<(ErrorKind, &'static str)> {
    use ErrorKind::{Forbidden, Invalid, NotServed, Rejected, Unauthenticated, Unavailable};
    let says = |words: &str| text.contains(words);
    let says_any = |phrases: &[&str]| phrases.iter().any(|words| says(words));
    // A bare "Unauthorized" is the API server's answer to the auth method's own JWT.
    let kubernetes_failed = says_any(KUBERNETES_FAILED) || text.ends_with("Unauthorized");
    // Consul's own storage errors also say "lookup failed", but always name what was looked up.
    let jwt_is_invalid = says_any(JWT_INVALID) || text.starts_with("lookup failed");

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
        500 if jwt_is_invalid => (Unauthenticated, "the auth method does not accept the JWT"),
        500 | 503 if says("rate limit exceeded") => (Unavailable, "rate limited"),
        429 => (Unavailable, "rate limited"),
        401 => (Unauthenticated, "the credentials are not accepted"),
        400 => (Invalid, "the request is not valid here"),
        300..=399 | 404 | 405 => (NotServed, "not found; is this Consul's HTTP API?"),
        408 => return None,
        402..=499 => (Rejected, "rejected"),
        _ => return None,
    })
}
