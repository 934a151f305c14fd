//! The faults that a test can inject.

use std::time::Duration;

use http::{Response, StatusCode};
use serde_json::json;

#[cfg(doc)]
use super::Injection;

/// What happens to a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Fault {
    /// It is sent after this long.
    Delay(Duration),
    /// It is sent when the [`Injection`] is dropped.
    Pause,
    /// It is never sent and never answered.
    Hang,
    /// It is not sent, and is answered with a Kubernetes `Status` of this code.
    Status(u16),
    /// It is not sent, and is answered as RBAC would refuse it.
    Forbidden,
    /// It is not sent, and gets exactly this answer.
    Respond(Box<Response<String>>),
    /// It is sent and served, and then the connection fails.
    LoseReply,
    /// Its answer's body stops arriving until the [`Injection`] is dropped: a watch lags, as if
    /// the connection were a black hole. This and the next two also hit watches that are already
    /// open.
    HoldEvents,
    /// Its watch events are lost.
    DropEvents,
    /// Its answer's body breaks off.
    CutEvents,
}

impl Fault {
    /// [`Respond`](Self::Respond), with a status code and a body.
    pub fn respond(code: u16, body: impl Into<String>) -> Self {
        Self::Respond(Box::new(response(code, body.into())))
    }

    pub(super) fn hits_the_body(&self) -> bool {
        matches!(self, Self::HoldEvents | Self::DropEvents | Self::CutEvents)
    }
}

fn response(code: u16, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() =
        StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response
}

/// An error in the API server's own form.
pub(super) fn status(code: u16, message: &str) -> Response<String> {
    let reason = StatusCode::from_u16(code)
        .ok()
        .and_then(|it| it.canonical_reason())
        .unwrap_or_default()
        .replace(' ', "");
    let status = json!({
        "kind": "Status",
        "apiVersion": "v1",
        "status": "Failure",
        "code": code,
        "reason": reason,
        "message": message,
    });
    response(code, status.to_string())
}
