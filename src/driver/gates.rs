//! The gates and caches of a driver: which keys they hold back, and when they fail and recover.

use std::{hash::Hash, sync::Arc, task::Context};

use ahash::{AHashMap, AHashSet};
use futures::{FutureExt, future::BoxFuture};

use crate::{
    Access, Error, ReadinessGate,
    gate::{Gates, Readiness, State, readiness_of},
};

/// A term of leadership, and the gate that named it.
pub(super) struct LeaderTerm {
    pub gate: Arc<dyn ReadinessGate>,
    pub number: u64,
    /// Set if the term covers only this namespace, as it does when the process leads only a shard.
    pub namespace: Option<String>,
}

struct DriverGate {
    gate: Arc<dyn ReadinessGate>,
    /// A secondary cache holds keys back only while it syncs.
    is_secondary: bool,
    /// The gate's readiness at the last call of `look`.
    seen: Readiness,
}

pub(super) struct GateSet {
    members: Vec<DriverGate>,
    all: Gates,
    changed: BoxFuture<'static, ()>,
    /// The failure that was last reported, for as long as that failure lasts.
    reported: Option<Readiness>,
    /// How many calls of `look` have found a recovery.
    recoveries: u64,
}

impl GateSet {
    pub(super) fn new(gates: &Gates, secondaries: &Gates) -> Self {
        let member = |is_secondary| {
            move |gate: &Arc<dyn ReadinessGate>| DriverGate {
                gate: gate.clone(),
                is_secondary,
                seen: gate.readiness(),
            }
        };
        let primaries = gates.members().iter().map(member(false));
        let others = secondaries.members().iter().map(member(true));
        Self {
            members: primaries.chain(others).collect(),
            all: Gates::new().with(gates.clone()).with(secondaries.clone()),
            changed: futures::future::ready(()).boxed(),
            reported: None,
            recoveries: 0,
        }
    }

    /// Whether any gate may have changed. If so, the caller must call `look`.
    pub(super) fn poll_changed(&mut self, cx: &mut Context<'_>) -> bool {
        if self.changed.poll_unpin(cx).is_pending() {
            return false;
        }
        // We subscribe before the caller looks, or a change in between would be missed.
        self.changed = self.all.readiness_changed();
        cx.waker().wake_by_ref();
        true
    }

    /// Reads every state anew, and gives the cause of a failure that has not been reported yet.
    pub(super) fn look(&mut self) -> Option<Error> {
        let mut has_recovered = false;
        for member in &mut self.members {
            let now = member.gate.readiness();
            has_recovered |= now.has_recovered_since(&member.seen);
            member.seen = now;
        }
        self.recoveries += u64::from(has_recovered);

        let last = self.reported.take();
        if self.state() != State::Failed {
            return None;
        }
        let now = Readiness::all(self.members.iter().map(|it| it.seen.clone()));
        let is_news = last.is_none_or(|last| is_news(&last, &now));
        let cause = now.cause().filter(|_| is_news).cloned();
        self.reported = Some(now);
        cause
    }

    /// The worst state at the last call of `look`.
    pub(super) fn state(&self) -> State {
        State::worst(self.members.iter().map(|it| it.seen.state()))
    }

    /// Whether some cache could not be read at the last call of `look`.
    pub(super) fn has_outage(&self) -> bool {
        matches!(self.state(), State::Syncing | State::Failed)
    }

    pub(super) fn contexts(&self) -> Vec<crate::Context> {
        self.all.contexts()
    }

    pub(super) fn recoveries(&self) -> u64 {
        self.recoveries
    }

    /// The terms in which a key of `namespace` would run, or `None` if it must wait.
    ///
    /// `has_own_keys` says whether a namespace has reconciled objects of its own. A secondary cache that is still
    /// syncing in such a namespace holds back only the keys of that namespace.
    pub(super) fn admit(
        &self,
        namespace: Option<&str>,
        has_own_keys: impl Fn(&str) -> bool,
    ) -> Option<Vec<LeaderTerm>> {
        let mut terms = Vec::new();
        for member in &self.members {
            let here = readiness_of(&member.gate, namespace);
            if member.is_secondary {
                let matters = |other: Option<&str>| {
                    namespace.is_none() || here.is_unwatched() || !other.is_some_and(&has_own_keys)
                };
                // The combined state shows only the worst part. If one part has failed, that hides that another
                // part is still syncing, so each part is checked separately.
                let syncs_here = here.syncing_parts().next().is_some();
                let syncs_elsewhere = member.seen.syncing_parts().any(matters);
                if here.state() == State::Syncing || syncs_here || syncs_elsewhere {
                    return None;
                }
                continue;
            }
            here.check().ok()?;
            terms.extend(here.term().map(|number| {
                LeaderTerm {
                    gate: member.gate.clone(),
                    number,
                    namespace: namespace
                        .filter(|_| member.seen.term() != Some(number))
                        .map(str::to_owned),
                }
            }));
        }
        Some(terms)
    }
}

/// Whether a failure differs from the one that was last reported. An RBAC manifest includes the permissions that
/// have not been tested yet, and shrinks as they are tested. That alone is not a new failure.
fn is_news(last: &Readiness, now: &Readiness) -> bool {
    let Some((old, new)) = last.cause().zip(now.cause()) else {
        return true;
    };
    let permissions = |error: &Error| -> Vec<Access> {
        let missing = error.missing_access().iter();
        missing.flat_map(Access::each_verb).collect()
    };
    let only_shrinks = || {
        let old = permissions(old);
        permissions(new)
            .iter()
            .all(|permission| old.contains(permission))
    };
    !(now.same_as(last) || (old.message() == new.message() && only_shrinks()))
}

/// The keys that wait for a gate, by namespace.
pub(super) struct Parked<Key>(AHashMap<Option<String>, AHashSet<Arc<Key>>>);

impl<Key: Eq + Hash> Parked<Key> {
    pub(super) fn new() -> Self {
        Self(AHashMap::new())
    }

    pub(super) fn insert(&mut self, namespace: Option<&str>, key: Arc<Key>) {
        let keys = self.0.entry(namespace.map(str::to_owned)).or_default();
        keys.insert(key);
    }

    /// Returns true if the key was parked.
    pub(super) fn remove(&mut self, namespace: Option<&str>, key: &Key) -> bool {
        let namespace = namespace.map(str::to_owned);
        let Some(keys) = self.0.get_mut(&namespace) else {
            return false;
        };
        let was_parked = keys.remove(key);
        if keys.is_empty() {
            self.0.remove(&namespace);
        }
        was_parked
    }

    pub(super) fn take_where(&mut self, is_open: impl Fn(Option<&str>) -> bool) -> Vec<Arc<Key>> {
        let open = self.0.extract_if(|it, _| is_open(it.as_deref()));
        open.flat_map(|(_, keys)| keys).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.0.values().map(|keys| keys.len()).sum()
    }
}
