//! Holds work back until the caches have applied this process's own writes.
//!
//! A [layer](wrap) on the client sees each write and its reply. It hands the write to every
//! reflector that watches that resource and namespace, where it is [pending](PendingWrites) until
//! the watch delivers it or a list takes its place. Meanwhile it stands in a [`WriteLog`], which is
//! what a reconcile waits on.

mod layer;
mod log;
mod pace;
mod pending;
mod registry;
mod reply;
mod request;
mod version;

pub(crate) use self::{
    layer::wrap,
    log::{Mark, WriteLog},
    pending::{Due, PendingWrites},
    registry::{Registry, RegistrySlot},
    request::{Collection, Target},
    version::{Version, VersionHash},
};

#[cfg(test)]
mod tests;
