//! Tests that need no server, so that they run in seconds and with nothing installed.
#![allow(clippy::disallowed_methods, reason = "tests play users")]

mod api;
mod consul;
mod driver;
mod installer;
mod layers;
mod tokens;
