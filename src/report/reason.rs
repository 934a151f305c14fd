//! Why something was changed or kept.

/// What happened to one token, key, copy or child, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// Changed: a key, copy or child was made.
    Created,
    /// Changed: it was brought up to date, in place.
    Updated,
    /// Changed: an object that an earlier controller wrote was taken over.
    Adopted,
    /// Changed: a copy or child was deleted and made again, because an immutable field differed.
    Recreated,
    /// Changed: an unused key began its grace period.
    Marked,
    /// Changed: a token was revoked, a key removed, or a copy or child deleted.
    Removed,
    /// Changed: something that is needed was missing, and was put back.
    Restored,
    /// Kept: all is as it should be. These are only counted, and have no [`Entry`](super::Entry).
    Current,
    /// Kept: its grace period has not ended.
    Grace,
    /// Kept: the key or the child is no longer desired, but something still uses it.
    InUse,
    /// Kept: left for the next pass, because of the time budget, a cap on changes, or a concurrent
    /// change.
    Deferred,
    /// Kept: the token names no pod or owner of the reaper's kind, or an impossible one. Only counted.
    NoPod,
    /// Kept: its namespace is outside the scope, or it records another cluster. Such tokens are
    /// counted, and do not get an entry each.
    OutOfScope,
    /// Kept: the rule cannot tell whether the copy belongs, a child is not clearly ours, a token may
    /// be another cluster's, or an owner may have been restored from a backup.
    CannotTell,
    /// Kept: the namespace is terminating or gone, so nothing can be created in it.
    NamespaceClosed,
    /// Kept, and needs a person: the name is taken by another object or another source.
    NameTaken,
    /// Kept, and needs a person: the copy or child differs in a field that cannot change.
    Immutable,
    /// Kept, and needs a person: pods require a key that the object lacks.
    Missing,
    /// Failed, and so kept. See [`Entry::error`](super::Entry::error).
    Failed,
    /// Kept, and not done yet: it waits for another object to be ready, or to be deleted.
    Waiting,
    /// Kept: it is no longer desired, but its kind or an annotation forbids deleting it.
    Protected,
    /// Kept, and needs a person: a child is as desired, and its own status says that it has failed.
    ChildFailed,
}

/// What a reason means for whoever reads a report, in order from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Change,
    Kept,
    Unfinished,
    NeedsAttention,
    Failure,
}

impl Reason {
    /// Whether this stands for a write (or, in a dry run, for one that would be made).
    pub fn is_change(self) -> bool {
        self.class() == Class::Change
    }

    /// The reason in `snake_case`, as in metric labels and serialized reports.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Updated => "updated",
            Self::Adopted => "adopted",
            Self::Recreated => "recreated",
            Self::Marked => "marked",
            Self::Removed => "removed",
            Self::Restored => "restored",
            Self::Current => "current",
            Self::Grace => "grace",
            Self::InUse => "in_use",
            Self::Deferred => "deferred",
            Self::NoPod => "no_pod",
            Self::OutOfScope => "out_of_scope",
            Self::CannotTell => "cannot_tell",
            Self::NamespaceClosed => "namespace_closed",
            Self::NameTaken => "name_taken",
            Self::Immutable => "immutable",
            Self::Missing => "missing",
            Self::Failed => "failed",
            Self::Waiting => "waiting",
            Self::Protected => "protected",
            Self::ChildFailed => "child_failed",
        }
    }

    /// `changed`, `kept` or `failed`, as in spans and metric labels.
    pub(crate) fn outcome(self) -> &'static str {
        match self.class() {
            Class::Change => "changed",
            Class::Kept | Class::Unfinished | Class::NeedsAttention => "kept",
            Class::Failure => "failed",
        }
    }

    /// The status of a condition whose worst entry has this reason.
    pub(super) fn condition_status(self) -> &'static str {
        match self.class() {
            Class::Change | Class::Kept => "True",
            Class::Unfinished => "Unknown",
            Class::NeedsAttention | Class::Failure => "False",
        }
    }

    /// Orders problems, so that a condition can name the worst.
    pub(super) fn severity(self) -> impl Ord {
        (self.class(), self)
    }

    /// There is no wildcard here, so that a new reason does not compile until it is classified.
    fn class(self) -> Class {
        match self {
            Self::Created
            | Self::Updated
            | Self::Adopted
            | Self::Recreated
            | Self::Marked
            | Self::Removed
            | Self::Restored => Class::Change,
            Self::Current
            | Self::Grace
            | Self::InUse
            | Self::Deferred
            | Self::NoPod
            | Self::OutOfScope
            | Self::CannotTell
            | Self::NamespaceClosed
            | Self::Protected => Class::Kept,
            Self::Waiting => Class::Unfinished,
            Self::NameTaken | Self::Immutable | Self::Missing | Self::ChildFailed => {
                Class::NeedsAttention
            }
            Self::Failed => Class::Failure,
        }
    }
}
