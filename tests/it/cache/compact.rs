//! The tests of the plain cache again, and what only a compact cache promises.
#![allow(clippy::duplicate_mod, reason = "each test runs in both modes")]

mod decoding;
#[path = "delivery.rs"]
mod delivery;
#[path = "faults.rs"]
mod faults;
mod model;
#[path = "reads.rs"]
mod reads;
#[path = "refusals.rs"]
mod refusals;

use super::*;

builders!(compact: true);
