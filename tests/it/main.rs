//! Tests against real servers. They are one binary, so that they link once and share the servers.
#![allow(clippy::disallowed_methods, reason = "tests play users")]

mod app_operator;
mod barrier;
mod cache;
mod children;
mod compatibility;
mod consul;
mod database_operator;
mod defaults;
mod driver;
mod errors;
mod explorer;
mod harness;
mod inputs;
mod leadership;
mod nodes;
mod operator;
mod preflight;
mod probes;
mod production;
mod projection;
mod propagation;
mod telemetry;
mod tokens;
mod vault;
mod write;
