//! What the clones of one `Children` share. None of it depends on the parent's type, so a pass is compiled only once.

use std::sync::atomic::AtomicBool;

use ahash::RandomState;

use super::{cache::KindCache, former::FormerKinds, users::Users};
use crate::{
    Access, Error,
    gate::{Controls, Gates},
    internal::client::ResourceClient,
    write::events::Publisher,
};

pub(super) struct Shared {
    /// The name of the operator.
    pub owner: String,
    pub parents: ResourceClient,
    /// The permissions on the parents: `get`, and `update` on their finalizers.
    pub parent_access: Vec<Access>,
    /// The permissions that are needed besides those of the caches.
    pub other_access: Vec<Access>,
    pub kinds: Vec<KindCache>,
    pub former: FormerKinds,
    pub users: Users,
    pub events: Publisher,
    pub caches: Gates,
    pub controls: Controls,
    pub hasher: RandomState,
    /// Whether some driver or `Controller` follows the changes of the children.
    pub is_followed: AtomicBool,
    /// Bad input to the builder, which each pass returns.
    pub invalid: Option<Error>,
}
