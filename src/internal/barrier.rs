//! Holds work back until the caches have applied this process's own writes.
//!
//! The life of one write:
//!
//! 1. A context is about to send it. `request.rs` reads from the URL and the body what it writes to.
//! 2. The [`Registry`] hands it to every reflector that watches that resource and namespace. It also
//!    enters the write in a [`WriteLog`], which is what a reconcile waits on.
//! 3. The reply arrives, or does not. `reply.rs` reads what the reply proves.
//! 4. Each reflector turns that into something to wait for, in its [`PendingWrites`]: a resource
//!    version, a delete event, or a list.
//! 5. When the last reflector has applied the write, the write leaves the log.

mod log;
mod pace;
mod pending;
mod registry;
mod reply;
mod request;
mod version;

pub(crate) use self::{
    log::{Mark, WriteLog},
    pending::{Due, PendingWrites, Selector},
    registry::{PATIENCE, Registry},
    reply::Reply,
    request::{Collection, NEVER_STORED, ResourcePath, Target, WriteRequest, verb_of},
    version::{Stamp, Version},
};

#[cfg(test)]
mod tests;
