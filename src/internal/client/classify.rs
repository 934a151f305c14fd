//! The one place that turns an API server's error response into an [`Error`].

use std::time::Duration;

use kube_client::core::{Status, response::StatusDetails};

use super::Call;
use crate::{
    Error, ErrorKind,
    error::{Cause, Signal},
    internal::{
        redact::{self, MALFORMED_APPLY, parse_status},
        text::excerpt,
    },
    scope::MAX_RETRY_AFTER,
};

const RBAC: &str = "rbac.authorization.k8s.io";

pub(super) const NO_STATUS: &str = "the body is no Kubernetes Status";

impl Call<'_> {
    /// The error for privilege escalation. RBAC lets a user grant only permissions that the user holds, unless the
    /// user has the verb `bind` or `escalate`.
    fn escalation(&self, user: &str) -> Error {
        let (verb, resources): (&str, &[&str]) = match self.resource {
            "rolebindings" => ("bind", &["roles", "clusterroles"]),
            "clusterrolebindings" => ("bind", &["clusterroles"]),
            _ => ("escalate", &[self.resource]),
        };
        let why = format!(
            "forbidden for {user}, who lacks the verb {verb:?} and does not hold every permission \
             that it grants"
        );
        self.error(ErrorKind::Forbidden, &why)
            .denied(user, resources.iter().map(|it| self.access(verb, it)))
    }
}

/// Classifies an answer that was not a success.
pub(crate) fn classify(
    call: &Call<'_>,
    code: u16,
    retry_after: Option<Duration>,
    body: &[u8],
) -> Error {
    let mut status = parse_status(body);
    if let Some(status) = status
        .as_mut()
        .filter(|_| !matches!(call.verb, "get" | "list" | "watch"))
    {
        redact::status(status, call.group.is_empty() && call.resource == "secrets");
    }
    let error = match &status {
        Some(status) => from_api_server(call, code, status),
        None => from_elsewhere(call, code, body),
    };
    let retry_after = retry_after.map(|pause| pause.min(MAX_RETRY_AFTER));
    error.with_retry_after(retry_after.or_else(|| hinted_pause(status.as_ref()?)))
}

/// The pause that a `Status` asks for in its details.
pub(super) fn hinted_pause(status: &Status) -> Option<Duration> {
    let seconds = status.details.as_ref()?.retry_after_seconds;
    (seconds > 0).then(|| Duration::from_secs(seconds.into()).min(MAX_RETRY_AFTER))
}

pub(super) fn words_of(status: &Status) -> String {
    excerpt(&status.message, 1000)
}

/// Classifies the `Status` in a watch's `ERROR` event.
pub(crate) fn classify_event(call: &Call<'_>, object: &[u8]) -> Error {
    classify(
        call,
        parse_status(object).map_or(500, |status| status.code),
        None,
        object,
    )
}

pub(super) fn from_api_server(call: &Call<'_>, code: u16, status: &Status) -> Error {
    let message = status.message.as_str();
    let words = words_of(status);
    let said = |kind: ErrorKind| call.error(kind, &words);
    let details = status.details.as_ref();
    let causes = details.map_or(&[][..], |it| &it.causes);
    let has_cause = |reason: &str| causes.iter().any(|cause| cause.reason == reason);
    match code {
        403 if has_cause("NamespaceTerminating") => {
            said(ErrorKind::Rejected).with_signal(Signal::NamespaceClosed)
        }
        // A webhook picks its own status code. Only a 429 from a webhook means that a retry may succeed.
        _ if code != 429 && is_admission(message) => said(ErrorKind::Rejected),
        403 => forbidden(call, message),
        404 if status.reason == "NotFound" => not_found(call, message, details),
        409 if status.reason == "AlreadyExists" => {
            said(ErrorKind::AlreadyExists).with_signal(Signal::Race)
        }
        409 => said(ErrorKind::Conflict),
        422 if causes.is_empty() && is_failed_patch(message) => said(ErrorKind::Conflict),
        // The write carried the UID of an object that has been replaced by another object with the same name.
        422 if causes.iter().any(|it| it.field == "metadata.uid") => said(ErrorKind::Conflict),
        422 => said(ErrorKind::Invalid).with_causes(
            causes
                .iter()
                .map(|it| Cause {
                    field: it.field.clone(),
                    message: it.message.clone(),
                })
                .collect(),
        ),
        400 | 413 => said(ErrorKind::Invalid),
        // A Service's ports are allocated before they are validated, so this complaint comes as a 500.
        500 if message.starts_with("duplicate nodePort") => {
            said(ErrorKind::Invalid).with_causes(vec![Cause {
                field: "spec.ports[0].nodePort".into(),
                message: "Duplicate value".into(),
            }])
        }
        // The server reports these as internal errors, but it has stored nothing and no retry can help.
        500 if message.starts_with(MALFORMED_APPLY) || is_too_large(message) => {
            said(ErrorKind::Invalid)
        }
        _ if has_cause("ResourceVersionTooLarge")
            || message.contains("Too large resource version") =>
        {
            said(ErrorKind::Unavailable).with_signal(Signal::Expired)
        }
        _ => by_code(call, code, &words),
    }
}

fn is_too_large(message: &str) -> bool {
    message.contains("etcdserver: request is too large")
        || message.contains("trying to send message larger than max")
}

/// This is all that the server says of a JSON patch whose `test` fails, or whose path has gone.
fn is_failed_patch(message: &str) -> bool {
    message.starts_with("the server rejected our request due to an error in our request")
}

/// A proxy's page, or the API server's plain-text 404 for a group that it does not know.
fn from_elsewhere(call: &Call<'_>, code: u16, body: &[u8]) -> Error {
    // A proxy's page may quote the request, and with it a credential or a Secret.
    let text = if body.trim_ascii() == b"404 page not found" {
        "page not found"
    } else {
        NO_STATUS
    };
    by_code(call, code, text)
}

fn by_code(call: &Call<'_>, code: u16, text: &str) -> Error {
    let error =
        |kind: ErrorKind, meaning: &str| call.error(kind, &format!("{meaning} ({code}: {text})"));
    match code {
        401 => error(
            ErrorKind::Unauthenticated,
            "the server does not accept the credentials",
        ),
        405 if call.verb == "watch" => error(ErrorKind::NotServed, "this kind is not watchable"),
        405 => error(ErrorKind::NotServed, "this kind does not have that verb"),
        404 => error(
            ErrorKind::NotServed,
            "not served; is its CRD installed, and is this the API server?",
        ),
        408 | 504 => error(ErrorKind::Timeout, "the server timed out"),
        410 => error(ErrorKind::Unavailable, "the resource version has expired")
            .with_signal(Signal::Expired),
        429 => {
            error(ErrorKind::Unavailable, "the server is throttling").with_signal(Signal::Throttled)
        }
        400..=499 => error(ErrorKind::Rejected, "refused"),
        _ => error(ErrorKind::Unavailable, "the server failed"),
    }
}

fn is_admission(message: &str) -> bool {
    message.contains("denied request") || message.contains("denied the request")
}

fn forbidden(call: &Call<'_>, message: &str) -> Error {
    if let Some((user, rest)) = quoted_after(message, " is forbidden: User ")
        && let Some(verb) = denied_verb(call, rest)
    {
        let mut why = format!("forbidden for {user}");
        // What the authorizer adds follows a colon, and no resource, group or namespace has one.
        if let Some((_, reason)) = rest.split_once(": ") {
            why = format!("{why}: {}", excerpt(reason, 1000));
        }
        let missing = call.access(verb, call.resource);
        return call
            .error(ErrorKind::Forbidden, &why)
            .denied(&user, [missing]);
    }
    if let Some((user, rest)) = quoted_after(message, " is forbidden: user ")
        && call.group == RBAC
        && rest.contains("is attempting to grant RBAC permissions not currently held")
    {
        return call.escalation(&user);
    }
    if call.verb == "patch" && is_bare_denial(message) {
        let why = "forbidden: an apply that makes its object needs the verb \"create\" too";
        let missing = call.access("create", call.resource);
        return call.error(ErrorKind::Forbidden, why).lacking([missing]);
    }
    let kind = if message.contains("status unknown for quota") {
        ErrorKind::Unavailable
    } else {
        ErrorKind::Rejected
    };
    call.error(kind, &excerpt(message, 1000))
}

/// When Kubernetes 1.30 refuses the create within an apply, it names neither the user nor the verb.
/// It gives only the authorizer's reason, and RBAC has none unless a binding's role is missing.
fn is_bare_denial(message: &str) -> bool {
    let Some((_, reason)) = message.split_once(" is forbidden:") else {
        return false;
    };
    let reason = reason.trim();
    reason.is_empty() || reason.starts_with("RBAC: ")
}

/// The verb that the authorizer's words name, if the request needed it.
fn denied_verb<'a>(call: &Call<'a>, words: &str) -> Option<&'a str> {
    // An apply that makes its object needs the verb `create` as well.
    let also = (call.verb == "patch").then_some("create");
    let mut needed = std::iter::once(call.verb).chain(also);
    needed.find(|verb| words.starts_with(&format!(" cannot {verb} resource ")))
}

fn not_found(call: &Call<'_>, message: &str, details: Option<&StatusDetails>) -> Error {
    let Some(details) = details.filter(|it| !it.name.is_empty()) else {
        return by_code(call, 404, &excerpt(message, 1000));
    };
    // The details name the object, also where a subresource of it was asked for.
    let resource = call.resource.split('/').next();
    let names_it = Some(&*details.kind) == resource
        && details.group == call.group
        && Some(&*details.name) == call.name;
    // The API server also fills in the details when it passes on a 404 from a server behind it.
    let passed_on = details
        .causes
        .iter()
        .any(|cause| cause.reason == "UnexpectedServerResponse");
    if names_it && !passed_on && call.verb != "create" {
        call.error(ErrorKind::NotFound, "it does not exist")
            .with_signal(Signal::Race)
    } else if details.kind == "namespaces" && Some(&*details.name) == call.namespace {
        call.error(ErrorKind::Rejected, "the namespace does not exist")
            .with_signal(Signal::NamespaceClosed)
    } else if call.group == RBAC
        && matches!(call.resource, "rolebindings" | "clusterrolebindings")
        && matches!(call.verb, "create" | "update" | "patch")
    {
        let why = format!(
            "its role {:?} does not exist, and binding a missing role takes the verb \"bind\"",
            details.name
        );
        call.error(ErrorKind::Forbidden, &why)
    } else {
        by_code(call, 404, &excerpt(message, 1000))
    }
}

/// The Go-quoted string that follows `marker`, and the text after it.
fn quoted_after<'a>(message: &'a str, marker: &str) -> Option<(String, &'a str)> {
    let (_, rest) = message.split_once(marker)?;
    // Go and JSON quote printable text alike. A name that needs more gets no suggested binding.
    let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
    let text = strings.next()?.ok().filter(|text| !text.is_empty())?;
    Some((text, rest.get(strings.byte_offset()..)?))
}

#[cfg(test)]
mod tests;
