//! Compares the configuration of an auth method with this cluster.
//!
//! Comparing the API server's address or CA would prove nothing: a proxy has its own address and
//! CA, and two clusters can have the same. What counts is which cluster signs the JWTs that the
//! method accepts. The comparison is made in this process, so no credential in the configuration is
//! sent anywhere.

mod keys;
#[cfg(feature = "consul")]
mod reviewer;

use std::sync::Arc;

pub(crate) use self::keys::{PublicKeySource, compare_keys};
#[cfg(feature = "consul")]
pub(crate) use self::reviewer::compare_reviewer;
use crate::{
    Error, ErrorKind, Result,
    pods::{Identity, KeySet},
};

fn require_cluster(cluster: Option<&Identity>) -> Result<&Identity> {
    let why = "the inventory does not forward PodInventory::cluster";
    cluster.ok_or_else(|| Error::new(ErrorKind::Halted, why))
}

async fn our_keys(cluster: Option<&Identity>) -> Result<Arc<KeySet>> {
    let keys = require_cluster(cluster)?.signing_keys().await?;
    if keys.keys.is_empty() {
        let why = "the API server publishes no key";
        return Err(Error::new(ErrorKind::NotServed, why));
    }
    Ok(keys)
}
