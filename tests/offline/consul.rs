//! The Consul client, against stand-ins for what a real agent cannot be made to do.

mod enterprise;
mod lists;

use kube_steady::{ErrorKind, consul::Consul, tokens::TokenStore};
use serde_json::json;
use support::{
    consul::ROOT,
    net::{Server, stand_in},
    reaping::{UNKNOWN, accessor, client_of, description, reaper_of},
};
