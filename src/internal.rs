//! The machinery that the public modules share. Nothing in here is reachable by its own path.

pub(crate) mod annotations;
pub(crate) mod backoff;
pub(crate) mod barrier;
pub(crate) mod client;
pub(crate) mod condition;
pub(crate) mod deadline;
pub(crate) mod digest;
pub(crate) mod forward;
#[cfg(any(feature = "consul", feature = "vault"))]
pub(crate) mod http;
pub(crate) mod idle;
pub(crate) mod informer;
pub(crate) mod inputs;
pub(crate) mod json;
pub(crate) mod kept_log;
pub(crate) mod key;
pub(crate) mod kinds;
pub(crate) mod labels;
pub(crate) mod names;
pub(crate) mod owners;
pub(crate) mod pass;
pub(crate) mod pod_spec;
#[cfg(any(test, fuzzing))]
pub mod properties;
pub(crate) mod recent;
pub(crate) mod redact;
pub(crate) mod telemetry;
pub(crate) mod text;
pub(crate) mod yielded;
