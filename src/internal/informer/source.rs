//! What a reflector lists and watches.

use super::{rate_limit::RateLimit, settings::Timeouts};
use crate::internal::client::{Query, ResourceClient};

/// The reflectors that one informer has started share one value of this type.
pub(super) struct WatchSource {
    pub api: ResourceClient,
    pub query: Query,
    pub timeouts: Timeouts,
    /// Whether a kind that is not served counts as having no objects.
    pub is_optional: bool,
    pub rate_limit: RateLimit,
}
