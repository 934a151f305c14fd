//! Reads the API server's JSON as it arrives, without decoding more of it than is needed.

mod brackets;
pub(crate) mod cursor;
mod escape;
pub(crate) mod event;
pub(crate) mod lines;
mod nulls;
pub(crate) mod page;

pub(crate) use self::{
    escape::{escape_for_yaml, escape_like_go},
    nulls::without_nulls,
};
#[cfg(test)]
mod tests;

/// The limit on one object, and so on a watch line. etcd stores 1.5 MiB by default, and JSON
/// escapes can make that six times longer.
pub(crate) const MAX_OBJECT: usize = 32 << 20;
