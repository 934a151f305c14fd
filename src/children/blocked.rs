//! The names that are in some parent's way, so that the parent hears when one is free.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::internal::informer::Key;

/// A blocked parent is reconciled each minute, and says so again. One that is gone does not.
const LIFETIME: Duration = Duration::from_secs(180);

/// The position of a kind, and the key of one of its objects.
type Name = (usize, Key);

#[derive(Default)]
pub(super) struct Blocked(Mutex<State>);

#[derive(Default)]
struct State {
    /// For each name, its parents and when each last said so.
    parents: HashMap<Name, HashMap<Key, Instant>>,
    last_expiry: Option<Instant>,
}

impl Blocked {
    pub(super) fn insert(&self, name: Name, parent: Key) {
        let mut state = self.0.lock();
        if state.last_expiry.is_none_or(|it| it.elapsed() > LIFETIME) {
            state.last_expiry = Some(Instant::now());
            state.parents.retain(|_, parents| {
                parents.retain(|_, said| said.elapsed() < LIFETIME);
                !parents.is_empty()
            });
        }
        let parents = state.parents.entry(name).or_default();
        parents.insert(parent, Instant::now());
    }

    pub(super) fn parents(&self, name: &Name) -> Vec<Key> {
        let state = self.0.lock();
        let parents = state.parents.get(name).into_iter().flatten();
        let recent = parents.filter(|(_, said)| said.elapsed() < LIFETIME);
        recent.map(|(parent, _)| parent.clone()).collect()
    }
}
