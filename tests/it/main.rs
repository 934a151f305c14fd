//! Tests against real servers. They are one binary, so that they link once and share the servers.
#![allow(clippy::disallowed_methods, reason = "tests play users")]

#[path = "../support/mod.rs"]
mod support;

mod cache;
mod consul;
mod driver;
mod leadership;
mod preflight;
mod probes;
mod production;
mod projection;
mod propagation;
mod tokens;
