//! Classifies the errors of kube's own client.

use kube_client::{client::AuthError, core::Status};

use super::{
    Call,
    classify::{NO_STATUS, from_api_server, hinted_pause, words_of},
};
use crate::{
    Error, ErrorKind,
    error::{Signal, chain},
    internal::{redact, text::decode_failure},
    scope::Scope,
};

/// The reason of the `Status` in which kube wraps a body that is not a `Status`, such as a proxy's page.
const NOT_A_STATUS: &str = "Failed to parse error data";

impl Error {
    /// Classifies the error of one of your own kube calls. `what` says what the call did, as in `create pod`.
    ///
    /// A single response cannot show whether a 403 is real or comes from an API server that is starting, and the
    /// error carries no [RBAC manifest](Self::fix). Only the message of a `Status` is passed on, because other
    /// errors may quote a body.
    pub fn from_kube(what: &str, error: kube_client::Error) -> Self {
        let failed = |kind: ErrorKind, why: &str| Self::new(kind, format!("cannot {what}: {why}"));
        let error = match error {
            kube_client::Error::Api(mut status) => {
                let is_secret = may_be_about_a_secret(what, &status);
                redact::status(&mut status, is_secret);
                from_status(failed, *status)
            }
            kube_client::Error::SerdeError(error) => {
                failed(ErrorKind::Invalid, &decode_failure(&error))
            }
            kube_client::Error::BuildRequest(error) => {
                failed(ErrorKind::Invalid, "bad request").with_source(error)
            }
            other => unanswered(failed, other),
        };
        Scope::note_error(&error);
        error
    }
}

/// kube's error does not say which resource was asked for.
fn may_be_about_a_secret(what: &str, status: &Status) -> bool {
    let kind = status.details.as_ref().map_or("", |it| &it.kind);
    matches!(kind, "Secret" | "secrets")
        || what.to_lowercase().contains("secret")
        || ["Kind=Secret", "field Secret."]
            .iter()
            .any(|it| status.message.contains(it))
}

fn from_status(failed: impl Fn(ErrorKind, &str) -> Error, mut status: Status) -> Error {
    if status.reason == NOT_A_STATUS {
        status.message = NO_STATUS.into();
    }
    let words = words_of(&status);
    // The authorizer's message is the only record of the verb that was asked for.
    let after_user = words.split_once("\" cannot ").map(|(_, rest)| rest);
    let verb = after_user.and_then(|rest| rest.split(' ').next());
    let call = Call {
        verb: verb.unwrap_or_default(),
        group: "",
        resource: "",
        namespace: None,
        name: None,
    };
    let meaning = from_api_server(&call, status.code, &status);

    let why = format!("{} {words}", status.code);
    let names_an_object = status
        .details
        .as_ref()
        .is_some_and(|it| !it.name.is_empty());
    let error = match meaning.signal() {
        // We do not know which object was asked for, so any that the server names will do.
        _ if status.code == 404 && names_an_object => failed(ErrorKind::NotFound, &why),
        // Nothing shows that the caller had read the object before, so this does not count as a lost race.
        Some(Signal::Race) => failed(meaning.kind(), &why),
        Some(signal) => failed(meaning.kind(), &why).with_signal(signal),
        None => failed(meaning.kind(), &why),
    };
    error.with_retry_after(hinted_pause(&status))
}

/// Classifies a request that got no answer.
pub(super) fn unanswered(
    failed: impl Fn(ErrorKind, &str) -> Error,
    error: kube_client::Error,
) -> Error {
    // A credential plugin's error quotes the plugin's output, so it is not passed on.
    if chain(&error).any(|cause| cause.is::<AuthError>()) {
        let why = "the client cannot get credentials from its token file or plugin";
        return failed(ErrorKind::Unauthenticated, why);
    }
    failed(ErrorKind::Unavailable, "the connection failed").with_source(error)
}
