//! Reconciliation primitives for kube-runtime operators.
#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod access;
pub mod cache;
mod condition;
#[cfg(feature = "consul")]
pub mod consul;
mod deadline;
mod digest;
pub mod driver;
mod error;
pub mod gate;
mod informer;
pub mod leadership;
mod live;
mod marks;
mod names;
mod pass;
pub mod pods;
mod preflight;
#[cfg(feature = "probes")]
pub mod probes;
pub mod projection;
pub mod propagation;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod properties;
mod report;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
pub mod tokens;

pub use async_trait::async_trait;

pub use self::{
    access::{Access, Manifest},
    error::{Error, ErrorKind, Result},
    preflight::{offline_client, preflight},
    report::{Entry, Reason, Report},
};
#[doc(inline)]
pub use self::{cache::Cache, driver::Driver, gate::ReadinessGate};
