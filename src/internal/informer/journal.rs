//! The changes of a table since the oldest read that a running reconcile has made.
//!
//! With this journal, recording a read costs the same however many objects the read returned. The read keeps only
//! its position, and what the read saw is the present table with the later changes undone.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use crate::{
    internal::{barrier::Stamp, key::Key},
    scope::Changed,
};

/// A read counts as out of date once this many changes have followed it.
const MAX_CHANGES: usize = 100_000;

#[derive(Default)]
pub(super) struct Journal {
    /// How many changes there have been.
    position: u64,
    /// The latest changes. The last has the number `position`.
    changes: VecDeque<JournalEntry>,
    /// Each read at the present position holds a clone of this, which keeps the later changes in the journal.
    pin: Arc<()>,
    /// The earlier positions that readers may still hold, oldest first.
    pinned: VecDeque<(u64, Weak<()>)>,
    /// The position when a list was last applied. A list may skip versions, and a watch does not.
    last_list: Option<u64>,
}

pub(super) struct JournalEntry {
    pub changed: Changed,
    pub before: Option<Stamp>,
    /// The resource version of the change, if the server has named one.
    pub version: Option<Stamp>,
}

impl Journal {
    pub(super) fn position(&self) -> u64 {
        self.position
    }

    pub(super) fn pin(&self) -> &Arc<()> {
        &self.pin
    }

    /// Counts a change, and keeps it if some reader is at an earlier position.
    pub(super) fn push(&mut self, change: impl FnOnce() -> JournalEntry) {
        if Arc::strong_count(&self.pin) > 1 {
            let pin = std::mem::take(&mut self.pin);
            self.pinned.push_back((self.position, Arc::downgrade(&pin)));
        }
        self.position += 1;
        let is_released = |(position, pin): &mut (u64, Weak<()>)| {
            pin.strong_count() == 0 || self.position - *position > MAX_CHANGES as u64
        };
        while self.pinned.pop_front_if(is_released).is_some() {}
        let Some((oldest, _)) = self.pinned.front() else {
            self.changes = VecDeque::new();
            return;
        };
        self.changes.push_back(change());
        let needed = (self.position - oldest) as usize;
        self.changes
            .drain(..self.changes.len().saturating_sub(needed));
    }

    pub(super) fn note_list(&mut self) {
        self.last_list = Some(self.position);
    }

    /// Whether a list may have made some of the changes after `position`.
    pub(super) fn has_list_since(&self, position: u64) -> bool {
        self.last_list > Some(position)
    }

    /// The changes after `position`, each with its number. `None` if they are no longer known.
    pub(super) fn since(
        &self,
        position: u64,
    ) -> Option<impl Iterator<Item = (u64, &JournalEntry)>> {
        let count = usize::try_from(self.position.checked_sub(position)?).ok()?;
        let skipped = self.changes.len().checked_sub(count)?;
        Some((position + 1..).zip(self.changes.range(skipped..)))
    }

    /// The version that an object had at `position`, given its version `now`.
    pub(super) fn undo(
        &self,
        key: &Key,
        position: u64,
        now: Option<Stamp>,
    ) -> Option<Option<Stamp>> {
        let first = self
            .since(position)?
            .find(|(_, change)| change.changed.key == *key);
        Some(first.map_or(now, |(_, change)| change.before))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(journal: &mut Journal, before: &str) {
        journal.push(|| JournalEntry {
            changed: Changed {
                key: Key::new("", "a"),
                index_keys: Vec::new(),
            },
            before: Some(Stamp::of(before)),
            version: None,
        });
    }

    #[test]
    fn changes_are_kept_only_for_as_long_as_a_reader_needs_them() {
        let mut journal = Journal::default();
        change(&mut journal, "1");
        assert!(journal.changes.is_empty());

        let (pin, position) = (journal.pin().clone(), journal.position());
        change(&mut journal, "2");
        change(&mut journal, "3");
        assert_eq!(
            journal.undo(&Key::new("", "a"), position, None),
            Some(Some(Stamp::of("2")))
        );
        drop(pin);
        change(&mut journal, "4");
        assert!(journal.changes.is_empty() && journal.since(position).is_none());
    }

    #[test]
    fn a_reader_that_never_ends_does_not_grow_the_journal_for_ever() {
        let mut journal = Journal::default();
        let _pin = journal.pin().clone();
        (0..=MAX_CHANGES).for_each(|_| change(&mut journal, "1"));
        assert!(journal.changes.is_empty() && journal.since(0).is_none());
    }
}
