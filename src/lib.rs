//! Reconciliation primitives for kube-runtime operators. They follow one rule: **observe the victim,
//! then read the reason live, then write only if the victim is unchanged. An error means keep.**
//!
//! ```no_run
//! use kube::runtime::controller::Action;
//! use kube_steady::{Error, pods::Pods, tokens::{TokenReaper, TokenStore}};
//!
//! async fn reconcile(reaper: &TokenReaper<impl TokenStore, Pods>) -> Result<Action, Error> {
//!     let report = reaper.sweep().await?; // a missing right comes back at once, with its Role
//!     Ok(report.action()) // requeue when a grace period ends
//! }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Read from a cache that never hangs | [`Cache`] |
//! | Run a `reconcile` function from such caches | [`Driver`] |
//! | Write only what has not changed since you looked | [`write`](mod@write) |
//! | Revoke the tokens of pods that are gone | [`tokens`], with [`pods`] |
//! | Update a ConfigMap or Secret, and keep the keys that pods need | [`projection`] |
//! | Copy objects into other namespaces | [`propagation`] |
//! | Check or print the RBAC that all this needs | [`preflight()`], [`Manifest`] |
//! | Have one writer among replicas | [`leadership`] |
//!
//! The three reconcilers are built and called alike: `new`, then setters such as `gate` and `dry_run`,
//! then `reconcile` for one thing and, where there are many, `sweep` for all. Each call gives a
//! [`Report`] or an [`Error`], and both have the `action()` for kube-runtime.
//!
//! # Features
//!
//! None is on by default. Your application picks kube's TLS stack and k8s-openapi's version.
//!
//! | Feature | Adds |
//! |---|---|
//! | `consul` | The module `consul`: a token store, and a login that is never followed by a 403 |
//! | `probes` | The module `probes`: `/readyz` and `/livez` |
//! | `metrics` | Figures through the `metrics` facade |
//! | `testing` | The module `testing`: a real control plane, faults, doubles and an explorer |
#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod access;
pub mod cache;
pub mod children;
#[cfg(feature = "consul")]
pub mod consul;
pub mod driver;
mod error;
pub mod gate;
mod internal;
pub mod leadership;
#[cfg(feature = "operator")]
pub mod operator;
pub mod pods;
mod preflight;
#[cfg(feature = "probes")]
pub mod probes;
pub mod projection;
pub mod propagation;
mod report;
#[cfg(feature = "testing")]
pub mod testing;
pub mod tokens;
pub mod write;

pub use async_trait::async_trait;

#[cfg(fuzzing)]
#[doc(hidden)]
pub use self::internal::properties;
#[cfg(feature = "operator")]
#[doc(inline)]
pub use self::operator::Operator;
pub use self::{
    access::{Access, Manifest},
    error::{Error, ErrorKind, Result},
    internal::client::offline_client,
    preflight::preflight,
    report::{Entry, Reason, Report},
};
#[doc(inline)]
pub use self::{cache::Cache, driver::Driver, gate::ReadinessGate};

/// Compiles the code in the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/children.md")]
    struct Children;
    #[doc = include_str!("../docs/controller.md")]
    struct Controller;
    #[doc = include_str!("../docs/driver.md")]
    struct Driver;
    #[doc = include_str!("../docs/production.md")]
    struct Production;
    #[doc = include_str!("../docs/rbac.md")]
    struct Rbac;
    #[doc = include_str!("../docs/testing.md")]
    struct Testing;
    #[doc = include_str!("../docs/writes.md")]
    struct Writes;
}
