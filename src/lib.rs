//! Building blocks for Kubernetes operators, on top of kube-rs.
//!
//! An operator decides from caches, and a cache can be behind, incomplete or forbidden. So whatever
//! deletes something here notes the object's version, confirms its reasons with the API server, and
//! deletes only if the object has not changed. After any error, the object stays.
//!
//! Start with the [tutorial](guide::tutorial). Each piece also works alone, inside
//! [the `Controller` that you have](guide::controller).
//!
//! | To | Use |
//! |---|---|
//! | Read from a cache that never hangs | [`Cache`] |
//! | Run a `reconcile` function from such caches | [`Driver`] |
//! | Apply and prune what a parent owns | [`children`] |
//! | Write conditionally, set a status, hold a finalizer, read your own writes | [`write`](mod@write) |
//! | Wire all that to a Lease, probes and SIGTERM | `Operator` |
//! | Revoke the tokens of pods that are gone | [`tokens`], with [`pods`] |
//! | Update a ConfigMap or Secret, and keep the keys that pods need | [`projection`] |
//! | Copy objects into other namespaces | [`propagation`] |
//! | Check or print the RBAC that all this needs | [`preflight()`], [`Manifest`] |
//! | Have one writer among replicas | [`leadership`] |
//!
//! The children, the token reaper, the projector and the propagator are the four *reconcilers*. Each has
//! the setters `gate` and `dry_run`, and the methods `required_access` and `reconcile`. One call of
//! `reconcile` is a *pass*. A pass gives a [`Report`] or an [`Error`], and both have an `action()` for
//! kube-runtime.
//!
//! # Features
//!
//! None is on by default. Your application picks kube's TLS stack and k8s-openapi's version.
//!
//! | Feature | Adds |
//! |---|---|
//! | `consul` | The module `consul`: a token store, and a login that waits until its token works |
//! | `vault` | The module `vault`: a token store |
//! | `operator` | `Operator`, and the feature `probes` |
//! | `probes` | The module `probes`: `/readyz` and `/livez` |
//! | `metrics` | Metrics through the `metrics` facade. An `Operator` serves them at `/metrics` |
//! | `testing` | The module `testing`: a real control plane, faults, doubles and an explorer |
#![forbid(unsafe_code)]
#![deny(missing_docs)]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod access;
pub mod cache;
pub mod children;
#[cfg(feature = "consul")]
pub mod consul;
mod context;
pub mod driver;
mod error;
pub mod gate;
#[cfg(any(doc, doctest))]
pub mod guide;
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
pub mod scope;
#[cfg(feature = "testing")]
pub mod testing;
pub mod tokens;
#[cfg(feature = "vault")]
pub mod vault;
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
    context::Context,
    error::{Error, ErrorKind, Result},
    internal::client::offline_client,
    preflight::preflight,
    report::{Entry, Reason, Report},
};
#[doc(inline)]
pub use self::{cache::Cache, driver::Driver, gate::ReadinessGate};

/// Compiles the code in the README.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
