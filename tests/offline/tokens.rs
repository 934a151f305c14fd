//! The reaper, on the in-memory doubles.

mod model;
mod passes;
mod reads;

use std::time::Duration;

use kube_steady::{
    ReadinessGate,
    pods::PodInventory,
    tokens::{TokenReaper, TokenStore},
};
use support::reaping::{eager, unseen};
