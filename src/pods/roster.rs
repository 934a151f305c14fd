//! Remembers the pods that have left, in bounded memory.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use super::PodRef;
use crate::internal::informer::{EventHandler, Key};

/// Two hashes a pod, and two generations: the last 25,000 pods at least, in about 1 MiB.
const GENERATION: usize = 50_000;

#[derive(Default)]
pub(super) struct Roster {
    hasher: RandomState,
    recent: HashSet<u64>,
    older: HashSet<u64>,
}

impl Roster {
    pub(super) fn has_departed(&self, pod: &PodRef) -> bool {
        let hash = self.hash(pod.namespace(), pod.name(), pod.uid());
        self.recent.contains(&hash) || self.older.contains(&hash)
    }

    fn hash(&self, namespace: &str, name: &str, uid: Option<&str>) -> u64 {
        self.hasher.hash_one((namespace, name, uid))
    }
}

impl EventHandler for Roster {
    /// The pod's UID.
    type Value = Arc<str>;

    fn changed(&mut self, key: &Key, before: Option<&Arc<str>>, after: Option<&mut Arc<str>>) {
        let Some(uid) = before.filter(|uid| Some(*uid) != after.as_deref()) else {
            return;
        };
        if self.recent.len() >= GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent
            .extend([Some(&**uid), None].map(|uid| self.hash(&key.namespace, &key.name, uid)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leave(roster: &mut Roster, name: &str) {
        roster.changed(&Key::new("ns", name), Some(&"u1".into()), None);
    }

    #[test]
    fn knows_a_pod_by_name_or_by_its_own_uid_only() {
        let mut roster = Roster::default();
        let pod = PodRef::new("ns", "web").unwrap();
        roster.changed(
            &Key::new("ns", "web"),
            Some(&"u1".into()),
            Some(&mut "u1".into()),
        );
        assert!(!roster.has_departed(&pod));
        leave(&mut roster, "web");
        assert!(roster.has_departed(&pod) && roster.has_departed(&pod.clone().with_uid("u1")));
        assert!(!roster.has_departed(&pod.with_uid("u2")));
    }

    #[test]
    fn forgets_the_oldest_and_no_more() {
        let mut roster = Roster::default();
        (0..=GENERATION).for_each(|n| leave(&mut roster, &format!("p{n}")));
        let departed = |n: usize| roster.has_departed(&PodRef::new("ns", format!("p{n}")).unwrap());
        assert!(!departed(0) && departed(GENERATION / 2) && departed(GENERATION));
    }
}
