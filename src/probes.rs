//! `/readyz` and `/livez` over named gates, in the API server's style.
//!
//! It needs the feature `probes`.
//!
//! ```no_run
//! use kube_steady::{pods::Pods, probes::Probes};
//!
//! # async fn run(client: kube::Client) -> kube_steady::Result<()> {
//! let pods = Pods::builder(client).start();
//! let _listener = Probes::new().gate("pods", pods.clone()).listen("0.0.0.0:8081")?;
//! # Ok(()) }
//! ```
//!
//! `/readyz` fails while a gate is syncing or has failed, and `/livez` only for what a restart would
//! cure. The [guide](crate::guide::production#probes) has the details.
//!
//! `?verbose` lists each check, `?exclude=NAME` skips one, and `/readyz/NAME` asks only one.
//! A failure is a 500 that lists each check, and gives the cause with any missing RBAC rule.

mod heartbeat;
mod listener;
#[cfg(all(feature = "metrics", feature = "operator"))]
pub(crate) mod prometheus;

use std::{
    convert::Infallible,
    fmt,
    future::{Ready, ready},
    net::ToSocketAddrs,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use percent_encoding::percent_decode_str;

use self::heartbeat::RuntimeHeartbeat;
pub use self::listener::Listener;
use crate::{ErrorKind, ReadinessGate, Result, gate::State};

/// The health endpoints of a process. It is a tower `Service` for any request, to mount in a server
/// that you already have; or call [`listen`](Self::listen).
#[derive(Clone)]
#[must_use]
#[doc(alias("healthz", "readyz", "livez", "health"))]
pub struct Probes {
    gates: Vec<(String, Arc<dyn ReadinessGate>)>,
    heartbeat: RuntimeHeartbeat,
    stuck_after: Duration,
}

impl Probes {
    /// Probes with no gates. Liveness watches the tokio runtime on which this is called, if any.
    pub fn new() -> Self {
        Self {
            gates: Vec::new(),
            heartbeat: RuntimeHeartbeat::of_current_runtime(),
            stuck_after: Duration::from_secs(60),
        }
    }

    /// Adds a check.
    pub fn gate(mut self, name: impl Into<String>, gate: impl ReadinessGate + 'static) -> Self {
        self.gates.push((name.into(), Arc::new(gate)));
        self
    }

    /// How long the runtime may fail to run a task before liveness fails: a minute by default. The time is counted from
    /// the first liveness probe that finds the runtime stuck.
    pub fn stuck_after(mut self, limit: Duration) -> Self {
        self.stuck_after = limit;
        self
    }

    /// Serves the probes on a thread of their own, which answers while every worker of the
    /// application's runtime is busy. A request gets 2 s and 16 KiB for its head.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) if the address cannot be bound.
    pub fn listen(self, address: impl ToSocketAddrs + fmt::Debug) -> Result<Listener> {
        Listener::bind(address).inspect(|listener| listener.serve(self))
    }

    fn respond<B>(&self, request: &Request<B>) -> Response<String> {
        let path = request.uri().path().trim_matches('/');
        let (probe, only) = match path.split_once('/') {
            Some((probe, name)) => (probe, Some(decoded(name))),
            None => (path, None),
        };
        let mut checks = match probe {
            #[cfg(all(feature = "metrics", feature = "operator"))]
            "metrics" if let Some(metrics) = prometheus::render() => {
                return text(StatusCode::OK, metrics);
            }
            "readyz" => self.checks(readiness),
            "livez" | "healthz" => {
                let mut checks = self.checks(liveness);
                checks.push(("runtime", self.heartbeat.check(self.stuck_after)));
                checks
            }
            _ => return text(StatusCode::NOT_FOUND, "try /readyz or /livez\n".into()),
        };
        if request.method() != Method::GET && request.method() != Method::HEAD {
            return text(StatusCode::METHOD_NOT_ALLOWED, "only GET\n".into());
        }
        if let Some(only) = only {
            checks.retain(|(name, _)| *name == only);
            if checks.is_empty() {
                return text(StatusCode::NOT_FOUND, "no such check\n".into());
            }
        }
        let mut is_verbose = false;
        for param in request.uri().query().unwrap_or_default().split('&') {
            match param.split_once('=').unwrap_or((param, "")) {
                ("exclude", excluded) => checks.retain(|(name, _)| *name != decoded(excluded)),
                ("verbose", _) => is_verbose = true,
                _ => {}
            }
        }

        let passed = checks.iter().all(|(_, outcome)| outcome.is_ok());
        if passed && !is_verbose {
            return text(StatusCode::OK, "ok".into());
        }
        let lines = checks.iter().map(|(name, outcome)| match outcome {
            Ok(note) => format!("[+]{name} ok{note}\n"),
            Err(cause) => format!("[-]{name} failed: {cause}\n"),
        });
        let lines: String = lines.collect();
        if passed {
            text(StatusCode::OK, format!("{lines}{probe} check passed\n"))
        } else {
            text(
                StatusCode::INTERNAL_SERVER_ERROR,
                format!("{lines}{probe} check failed\n"),
            )
        }
    }

    fn checks(&self, check: fn(&dyn ReadinessGate) -> CheckResult) -> Vec<(&str, CheckResult)> {
        self.gates
            .iter()
            .map(|(name, gate)| (&**name, check(&**gate)))
            .collect()
    }
}

/// `Ok` with a note if a check passed, or `Err` with the reason why it failed.
type CheckResult = Result<String, String>;

fn readiness(gate: &dyn ReadinessGate) -> CheckResult {
    let readiness = gate.readiness();
    match readiness.state() {
        State::Ready => Ok(String::new()),
        State::Degraded | State::Standby => Ok(format!(" ({readiness})")),
        State::Syncing => Err(readiness.to_string()),
        State::Failed => Err(readiness
            .cause()
            .map(ToString::to_string)
            .unwrap_or_default()),
    }
}

fn liveness(gate: &dyn ReadinessGate) -> CheckResult {
    match gate.readiness().cause() {
        Some(cause) if cause.kind() == ErrorKind::Stopped => Err(cause.to_string()),
        _ => Ok(String::new()),
    }
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn text(code: StatusCode, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = code;
    response.headers_mut().insert(
        header::CONTENT_TYPE,
        HeaderValue::from_static("text/plain; charset=utf-8"),
    );
    response.headers_mut().insert(
        header::X_CONTENT_TYPE_OPTIONS,
        HeaderValue::from_static("nosniff"),
    );
    response
}

impl Default for Probes {
    fn default() -> Self {
        Self::new()
    }
}

impl<B> tower::Service<Request<B>> for Probes {
    type Response = Response<String>;
    type Error = Infallible;
    type Future = Ready<Result<Response<String>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        ready(Ok(self.respond(&request)))
    }
}

impl fmt::Debug for Probes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.gates.iter().map(|(name, _)| name))
            .finish()
    }
}
