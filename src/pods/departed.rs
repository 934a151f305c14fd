//! Remembers the objects that have left the cache, in bounded memory.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use super::PodRef;
use crate::internal::informer::{EventHandler, Key};

/// How many hashes one generation holds. Each pod takes two hashes, so at least the last 25,000
/// pods are remembered, in about 1 MiB.
const GENERATION: usize = 50_000;

/// The event handler of [`Owners`](super::Owners). It keeps two generations of hashes. When the
/// recent generation is full, it replaces the older generation. That forgets the oldest pods
/// without tracking the age of each pod.
#[derive(Default)]
pub(super) struct Departed {
    hasher: RandomState,
    recent: HashSet<u64>,
    older: HashSet<u64>,
}

impl Departed {
    pub(super) fn contains(&self, pod: &PodRef) -> bool {
        let hash = self.hash(pod.namespace(), pod.name(), pod.uid());
        self.recent.contains(&hash) || self.older.contains(&hash)
    }

    fn hash(&self, namespace: &str, name: &str, uid: Option<&str>) -> u64 {
        self.hasher.hash_one((namespace, name, uid))
    }
}

impl EventHandler for Departed {
    /// The pod's UID.
    type Value = Arc<str>;

    fn changed(&mut self, key: &Key, before: Option<&Arc<str>>, after: Option<&mut Arc<str>>) {
        let Some(uid) = before else {
            return;
        };
        // The same UID means that the pod was only updated.
        if after.as_deref() == Some(uid) {
            return;
        }
        if self.recent.len() >= GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        // A token may name its pod with a UID or without one, so both forms are remembered.
        let with_uid = self.hash(&key.namespace, &key.name, Some(uid));
        let by_name = self.hash(&key.namespace, &key.name, None);
        self.recent.extend([with_uid, by_name]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leave(departed: &mut Departed, name: &str) {
        departed.changed(&Key::new("ns", name), Some(&"u1".into()), None);
    }

    #[test]
    fn knows_a_pod_by_name_or_by_its_own_uid_only() {
        let mut departed = Departed::default();
        let pod = PodRef::new("ns", "web").unwrap();
        let key = Key::new("ns", "web");
        departed.changed(&key, Some(&"u1".into()), Some(&mut "u1".into()));
        assert!(!departed.contains(&pod));
        leave(&mut departed, "web");
        assert!(departed.contains(&pod));
        assert!(departed.contains(&pod.clone().with_uid("u1")));
        assert!(!departed.contains(&pod.with_uid("u2")));
    }

    #[test]
    fn forgets_the_oldest_and_no_more() {
        let mut departed = Departed::default();
        for n in 0..=GENERATION {
            leave(&mut departed, &format!("p{n}"));
        }
        let pod = |n: usize| PodRef::new("ns", format!("p{n}")).unwrap();
        assert!(!departed.contains(&pod(0)));
        assert!(departed.contains(&pod(GENERATION / 2)));
        assert!(departed.contains(&pod(GENERATION)));
    }
}
