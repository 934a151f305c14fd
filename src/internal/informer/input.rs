//! An informer as an input of reconciles: what has changed since a read, in the table and on the
//! API server.

use std::collections::HashMap;

use futures::{
    FutureExt, StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};

use super::{
    store::Shared,
    table::{EventHandler, changed},
};
use crate::{
    ErrorKind, Result,
    internal::{
        barrier::Stamp,
        client::{LiveVersions, ResourceClient},
        key::Key,
    },
    scope::{
        Changed, ExpectedVersion, IndexKey, LiveComparison, OwnWrites, Question, Read, Source,
    },
};

/// How many namespaces of one cache are listed at once.
const CONCURRENCY: usize = 8;

/// What a table says about one object of a list.
#[derive(Default)]
struct Known {
    /// The object's version when the read was made.
    seen: Option<Stamp>,
    now: Option<Stamp>,
    /// Whether the object was under the index key that was read, at the time of the read or since.
    is_filed: bool,
}

impl<H: EventHandler> Source for Shared<H> {
    fn resource(&self) -> &str {
        &self.names.resource
    }

    fn changes(&self) -> BoxStream<'static, Changed> {
        let mut table = self.table.write();
        let changes = table
            .subscribe(false)
            .map(|delta| changed::<H>(&delta.key, delta.before.iter().chain(&delta.after)));
        if self.is_optional {
            stream::select(changes, table.subscribe_to_presence()).boxed()
        } else {
            changes.boxed()
        }
    }

    fn changes_since(&self, position: u64) -> Option<Vec<(u64, Changed)>> {
        let table = self.table.read();
        let changes = table.journal.since(position)?;
        Some(
            changes
                .map(|(number, change)| (number, change.changed.clone()))
                .collect(),
        )
    }

    fn position(&self) -> u64 {
        self.table.read().journal.position()
    }

    fn version_at(&self, key: &Key, position: u64) -> Option<Stamp> {
        self.seen(key, position)?
    }

    fn compare<'a>(
        &'a self,
        read: &'a Read,
        own: &'a OwnWrites,
    ) -> BoxFuture<'a, Result<LiveComparison>> {
        async move {
            let live = match &self.api {
                Some(api) => self.read_live(api, read).await?,
                None => self.own_versions(read),
            };
            let changed = match &read.question {
                Question::Object(key) => {
                    let seen = self.seen(key, read.position);
                    let is_same =
                        seen.is_some_and(|seen| self.is_as_expected(key, seen, &live, own));
                    (!is_same).then(|| key.to_string())
                }
                Question::List(_) => self.first_difference(read, None, &live, own),
                Question::Index(_, index_key) => {
                    self.first_difference(read, Some(index_key), &live, own)
                }
            };
            Ok(live.into_comparison(changed.map(|it| format!("{} {it:?}", self.resource()))))
        }
        .boxed()
    }

    fn had_reached(&self, read: &Read, versions: &[(Option<String>, Stamp)]) -> bool {
        let reflectors = self.health.reflectors();
        // The progress is read before the journal, so that the journal has every change up to it.
        let has_reached_now = versions.iter().all(|(namespace, version)| {
            let mut covering = reflectors
                .iter()
                .filter(|it| it.namespace().is_none() || it.namespace() == namespace.as_deref());
            covering.any(|reflector| reflector.has_reached(*version))
        });
        let table = self.table.read();
        let Some(mut changes) = table.journal.since(read.position) else {
            return false;
        };
        let came_after_the_live_read = |key: &Key, version: Option<Stamp>| {
            let mut covering = versions.iter().filter(|(namespace, _)| {
                namespace.is_none() || namespace.as_deref() == key.namespace()
            });
            covering.any(|(_, live)| version.is_some_and(|it| it.is_after(*live)))
        };
        has_reached_now
            && !table.journal.has_list_since(read.position)
            && changes.all(|(_, change)| {
                !read.question.is_affected_by(&change.changed)
                    || came_after_the_live_read(&change.changed.key, change.version)
            })
    }
}

impl<H: EventHandler> Shared<H> {
    /// The version of an object at `position`. The outer `None` means that the journal no longer reaches back that
    /// far, and the inner `None` that the table had no such object.
    fn seen(&self, key: &Key, position: u64) -> Option<Option<Stamp>> {
        let table = self.table.read();
        table
            .journal
            .undo(key, position, table.version(&key.namespace, &key.name))
    }

    /// Reads the metadata of what `read` was about.
    async fn read_live(&self, api: &ResourceClient, read: &Read) -> Result<LiveVersions> {
        let live = match &read.question {
            // Only a list can tell whether an object that the cache lacked matches the selectors.
            Question::Object(key)
                if self.query.has_selector() && self.version_at(key, read.position).is_none() =>
            {
                api.version_by_list(key, &self.query).await
            }
            Question::Object(key) => api.version_of(key).await,
            question => {
                let namespaces = match question.namespace() {
                    Some(namespace) => vec![Some(namespace.to_owned())],
                    None => self
                        .health
                        .reflectors()
                        .iter()
                        .map(|it| it.namespace().map(str::to_owned))
                        .collect(),
                };
                let query = &match question {
                    Question::Index(_, index_key)
                        if let Some(selector) = H::selector_of(index_key) =>
                    {
                        self.query.clone().with_labels(&selector)
                    }
                    _ => self.query.clone(),
                };
                let lists = stream::iter(namespaces).map(|namespace| async move {
                    api.versions_in(namespace.as_deref(), query).await
                });
                lists.buffer_unordered(CONCURRENCY).try_collect().await
            }
        };
        match live {
            Err(error) if self.is_optional && error.kind() == ErrorKind::NotServed => {
                Ok(LiveVersions::default())
            }
            live => live,
        }
    }

    /// A test double has no server, so its own objects stand in for the live ones.
    fn own_versions(&self, read: &Read) -> LiveVersions {
        let known = self.known(read, None).unwrap_or_default().into_iter();
        known
            .filter_map(|(key, known)| Some((key, known.now?)))
            .collect()
    }

    fn is_as_expected(
        &self,
        key: &Key,
        seen: Option<Stamp>,
        live: &LiveVersions,
        own: &OwnWrites,
    ) -> bool {
        let expected = own.expected(self.resource(), key, seen);
        // An object that this reconcile has written may not match the selectors, and then the live list lacks it.
        let is_ours_and_unselected = expected
            != seen.map_or(ExpectedVersion::Absent, ExpectedVersion::At)
            && self.query.has_selector()
            && live.get(key).is_none();
        expected.is_met_by(live.get(key)) || is_ours_and_unselected
    }

    /// The name of an object whose live state differs from what a read of a list or an index returned.
    fn first_difference(
        &self,
        read: &Read,
        index_key: Option<&IndexKey>,
        live: &LiveVersions,
        own: &OwnWrites,
    ) -> Option<String> {
        let Some(mut known) = self.known(read, index_key) else {
            return Some("*".into());
        };
        for key in live.keys() {
            known.entry(key.clone()).or_default();
        }
        let differences = known.into_iter().filter(|(key, known)| {
            // Metadata does not show an object's index keys. But if the cache has the live version and the object
            // is not under the key, the object cannot affect the read.
            let is_irrelevant = index_key.is_some()
                && !known.is_filed
                && live
                    .get(key)
                    .is_none_or(|(version, _)| Some(version) == known.now);
            !is_irrelevant && !self.is_as_expected(key, known.seen, live, own)
        });
        differences
            .map(|(key, _)| key)
            .min()
            .map(|key| key.to_string())
    }

    /// Every object that the table has, or had since `read`, in the namespaces of the read.
    fn known(&self, read: &Read, index_key: Option<&IndexKey>) -> Option<HashMap<Key, Known>> {
        let namespace = read.question.namespace();
        let is_filed = |keys: &[IndexKey]| index_key.is_some_and(|it| keys.contains(it));
        let table = self.table.read();
        let mut known = HashMap::new();
        for (namespace, space) in table.spaces_in(namespace) {
            for (name, entry) in space {
                let key = Key {
                    namespace: namespace.clone(),
                    name: name.clone(),
                };
                let is_filed = entry
                    .value
                    .as_ref()
                    .map_or(true, |value| is_filed(H::index_keys(value)));
                known.insert(
                    key,
                    Known {
                        seen: Some(entry.version),
                        now: Some(entry.version),
                        is_filed,
                    },
                );
            }
        }
        let changes: Vec<_> = table.journal.since(read.position)?.collect();
        for (_, change) in changes.into_iter().rev() {
            if namespace.is_none_or(|it| it == &*change.changed.key.namespace) {
                let known = known.entry(change.changed.key.clone()).or_default();
                known.seen = change.before;
                known.is_filed |= is_filed(&change.changed.index_keys);
            }
        }
        Some(known)
    }
}
