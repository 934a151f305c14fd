//! Sets a run beside two clean runs.
//!
//! 1. `snapshot.rs` reads the objects that a run has written.
//! 2. `aliases.rs` gives each object a name that is the same in every run, and `fields.rs` flattens
//!    the object into paths and values.
//! 3. `baseline.rs` masks the paths at which the clean runs differ. It compares the rest, and the
//!    numbers of creates and deletes. `diff.rs` prints the differences.

mod aliases;
mod baseline;
pub(super) mod diff;
pub(super) mod fields;
mod snapshot;

pub(super) use self::{
    aliases::{Aliases, NAMESPACE},
    baseline::{Baseline, CountRule},
    snapshot::{ListedObject, Snapshot},
};
