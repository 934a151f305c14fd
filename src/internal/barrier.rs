//! Holds work back until the caches have applied this process's own writes.
//!
//! The life of one write:
//!
//! 1. A context is about to send the write. `request.rs` reads the target of the write from the URL and the body.
//! 2. The [`Registry`] hands the write to every reflector that watches that resource and namespace (`registry.rs`).
//!    It also enters the write in a [`WriteLog`], which is what a reconcile waits on (`log.rs`).
//! 3. The reply arrives, or does not. `reply.rs` reads what the reply proves.
//! 4. Each reflector turns the reply into something to wait for, in its [`PendingWrites`]: a resource version, a
//!    delete event, or a list. `pending.rs` walks through that.
//! 5. When the last reflector has applied the write, the write leaves the log.

mod log;
mod pace;
mod pending;
mod registry;
mod reply;
mod request;
mod version;

pub(crate) use self::{
    log::{Moment, WriteLog},
    pending::{NeededList, PendingWrites, Selector},
    registry::{PATIENCE, Registry},
    reply::Reply,
    request::{NEVER_STORED, ResourceCollection, ResourcePath, WriteRequest, WriteTarget, verb_of},
    version::{Stamp, Version},
};

#[cfg(test)]
mod tests;
