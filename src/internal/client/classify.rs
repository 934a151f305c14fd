//! The one place that turns an API server's refusal into an [`Error`].

use std::time::Duration;

use kube_client::core::{Status, response::StatusDetails};

use super::Call;
use crate::{
    Error, ErrorKind,
    error::Signal,
    internal::text::{decode_failure, excerpt},
};

const RBAC: &str = "rbac.authorization.k8s.io";

const NO_STATUS: &str = "the body is no Kubernetes Status";

/// A longer `Retry-After` is a mistake, and would keep a cache from healing.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

impl Call<'_> {
    /// RBAC refuses to let anyone hand out rights that they lack, short of one special verb.
    fn escalation(&self, user: &str) -> Error {
        let (verb, resources): (&str, &[&str]) = match self.resource {
            "rolebindings" => ("bind", &["roles", "clusterroles"]),
            "clusterrolebindings" => ("bind", &["clusterroles"]),
            _ => ("escalate", &[self.resource]),
        };
        let why = format!(
            "forbidden for {user}, who lacks the verb {verb:?} and does not hold every right that it grants"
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
    let status = parse_status(body);
    let hinted = status
        .as_ref()
        .and_then(|it| it.details.as_ref())
        .map(|it| it.retry_after_seconds);
    let retry_after = retry_after.or(hinted
        .filter(|secs| *secs > 0)
        .map(|secs| Duration::from_secs(secs.into())));
    let error = match &status {
        Some(status) => from_api_server(call, code, status),
        None => from_elsewhere(call, code, body),
    };
    error.with_retry_after(retry_after.map(|delay| delay.min(MAX_RETRY_AFTER)))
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

pub(crate) fn from_kube(what: &str, error: kube_client::Error) -> Error {
    let failed = |kind: ErrorKind, why: &str| Error::new(kind, format!("cannot {what}: {why}"));
    match error {
        kube_client::Error::Api(status) => {
            // kube wraps a proxy's page in a `Status` of its own, with a reason that is a sentence.
            let words = if status.reason.contains(' ') {
                NO_STATUS.into()
            } else {
                excerpt(&status.message, 1000)
            };
            let verb = words
                .split_once("\" cannot ")
                .and_then(|(_, rest)| rest.split(' ').next())
                .unwrap_or_default();
            let call = Call {
                verb,
                group: "",
                resource: "",
                namespace: None,
                name: None,
            };
            let kind = if status.code == 404
                && status
                    .details
                    .as_ref()
                    .is_some_and(|it| !it.name.is_empty())
            {
                ErrorKind::Conflict
            } else {
                from_api_server(&call, status.code, &status).kind()
            };
            failed(kind, &format!("{} {words}", status.code))
        }
        kube_client::Error::SerdeError(error) => {
            failed(ErrorKind::Invalid, &decode_failure(&error))
        }
        kube_client::Error::BuildRequest(error) => {
            failed(ErrorKind::Invalid, "bad request").with_source(error)
        }
        other => unsent(failed, other),
    }
}

/// Classifies a request that got no answer.
pub(crate) fn unsent(
    failed: impl Fn(ErrorKind, &str) -> Error,
    error: kube_client::Error,
) -> Error {
    let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |it| (*it).source());
    // A credential plugin's error quotes the plugin's output, so it is not passed on.
    if chain
        .take(32)
        .any(<dyn std::error::Error>::is::<kube_client::client::AuthError>)
    {
        return failed(
            ErrorKind::Unauthenticated,
            "the client cannot get credentials from its token file or plugin",
        );
    }
    failed(ErrorKind::Unavailable, "the connection failed").with_source(error)
}

/// Every field of a `Status` is optional, so any JSON object would pass for one without its `kind`.
fn parse_status(body: &[u8]) -> Option<Status> {
    let value: serde_json::Value = serde_json::from_slice(body).ok()?;
    if value.get("kind")? != "Status" {
        return None;
    }
    serde_json::from_value(value).ok()
}

fn from_api_server(call: &Call<'_>, code: u16, status: &Status) -> Error {
    let message = status.message.as_str();
    let said = |kind: ErrorKind| call.error(kind, &excerpt(message, 1000));
    let details = status.details.as_ref();
    let has_cause = |reason: &str| {
        details.is_some_and(|it| it.causes.iter().any(|cause| cause.reason == reason))
    };
    match code {
        403 if has_cause("NamespaceTerminating") => {
            said(ErrorKind::Rejected).with_signal(Signal::NamespaceClosed)
        }
        403 | 400 | 422 if is_admission(message) => said(ErrorKind::Rejected),
        403 => forbidden(call, message),
        404 if status.reason == "NotFound" => not_found(call, message, details),
        409 if status.reason == "AlreadyExists" => {
            said(ErrorKind::Conflict).with_signal(Signal::Exists)
        }
        409 => said(ErrorKind::Conflict),
        400 | 413 | 422 => said(ErrorKind::Invalid),
        _ if has_cause("ResourceVersionTooLarge")
            || message.contains("Too large resource version") =>
        {
            said(ErrorKind::Unavailable).with_signal(Signal::Expired)
        }
        _ => by_code(call, code, &excerpt(message, 1000)),
    }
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
        404 | 405 => error(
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
        && rest.starts_with(&format!(" cannot {} resource ", call.verb))
    {
        let missing = call.access(call.verb, call.resource);
        return call
            .error(ErrorKind::Forbidden, &format!("forbidden for {user}"))
            .denied(&user, [missing]);
    }
    if let Some((user, rest)) = quoted_after(message, " is forbidden: user ")
        && call.group == RBAC
        && rest.contains("is attempting to grant RBAC permissions not currently held")
    {
        return call.escalation(&user);
    }
    let kind = if message.contains("status unknown for quota") {
        ErrorKind::Unavailable
    } else {
        ErrorKind::Rejected
    };
    call.error(kind, &excerpt(message, 1000))
}

fn not_found(call: &Call<'_>, message: &str, details: Option<&StatusDetails>) -> Error {
    let Some(details) = details.filter(|it| !it.name.is_empty()) else {
        return by_code(call, 404, &excerpt(message, 1000));
    };
    let names_it = details.kind == call.resource
        && details.group == call.group
        && Some(&*details.name) == call.name;
    // The API server also fills in the details when it passes on a 404 from a server behind it.
    let passed_on = details
        .causes
        .iter()
        .any(|cause| cause.reason == "UnexpectedServerResponse");
    if names_it && !passed_on && call.verb != "create" {
        call.error(ErrorKind::Conflict, "it does not exist")
            .with_signal(Signal::Absent)
    } else if details.kind == "namespaces" && Some(&*details.name) == call.namespace {
        call.error(ErrorKind::Rejected, "the namespace does not exist")
            .with_signal(Signal::NamespaceClosed)
    } else if call.group == RBAC
        && call.resource == "rolebindings"
        && matches!(call.verb, "create" | "update")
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
