//! Finds the objects that have left the label selector of a driver's cache, and now wait for its finalizer.
//!
//! 1. A finalizer records the driver's selector in an annotation of each object (`write/finalizer.rs`).
//! 2. Once a finalizer is known to be in use, the metadata of the kind is watched with no label selector.
//! 3. An object that is terminating, records this selector and no longer matches it is a stray. It is read live, and
//!    reconciled like an object of the cache until its finalizer has gone.

use std::{collections::BTreeSet, sync::Arc, task::Context, time::Duration};

use ahash::AHashMap;
use futures::{
    StreamExt,
    stream::{self, BoxStream, Fuse},
};
use kube_client::core::ObjectMeta;
use kube_runtime::reflector::ObjectRef;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    queue::RunCause,
    sources::{SourceEvent, TriggerSource, drain},
};
use crate::{
    Cache, ErrorKind, Result,
    cache::{Object, reference},
    internal::{
        backoff::Backoff,
        client::{Query, Shape},
        informer::{EventHandler, Informer, Settings},
        json::cursor::decode_metadata,
        labels,
    },
    scope::Selection,
};

/// How often the finalizers and the cache's namespaces are looked at again.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A stray that does not decode is held as that error.
type StrayObjects<K> = Arc<Mutex<AHashMap<ObjectRef<K>, Result<Arc<K>>>>>;

/// A new or changed stray, or `None` for an object that is no longer a stray.
type StrayChange<K> = (ObjectRef<K>, Option<Result<Arc<K>>>);

pub(super) struct Strays<K: Object> {
    cache: Cache<K>,
    pub selection: Arc<Selection>,
    found: StrayObjects<K>,
}

struct StrayWatch<K: Object> {
    strays: Strays<K>,
    /// The finalizers and the namespaces that `changes` is for.
    watched: (BTreeSet<String>, Vec<Option<String>>),
    changes: Fuse<BoxStream<'static, StrayChange<K>>>,
    next_check: Instant,
}

/// The table only says of each object whether it is a stray.
struct IsStray;

impl EventHandler for IsStray {
    type Value = bool;
}

impl<K: Object> Strays<K> {
    pub(super) fn new(cache: &Cache<K>) -> Self {
        let selection = Selection {
            resource: cache.informer().resource().into(),
            labels: cache.query().labels.trim().into(),
            finalizers: Mutex::default(),
        };
        Self {
            cache: cache.clone(),
            selection: Arc::new(selection),
            found: StrayObjects::default(),
        }
    }

    pub(super) fn get(&self, key: &ObjectRef<K>) -> Option<Result<Arc<K>>> {
        self.found.lock().get(key).cloned()
    }

    /// Returns `None` if the cache has no label selector, because then no object can become a stray.
    pub(super) fn source(&self) -> Option<Box<dyn TriggerSource<ObjectRef<K>>>> {
        if self.selection.labels.is_empty() {
            return None;
        }
        let strays = Self {
            cache: self.cache.clone(),
            selection: self.selection.clone(),
            found: self.found.clone(),
        };
        Some(Box::new(StrayWatch {
            strays,
            watched: Default::default(),
            changes: stream::empty().boxed().fuse(),
            next_check: Instant::now(),
        }))
    }
}

impl<K: Object> StrayWatch<K> {
    /// Begins the watch, or begins it again, if the finalizers or the namespaces have changed.
    fn check(&mut self) {
        let Strays {
            cache, selection, ..
        } = &self.strays;
        let Ok(api) = cache.api() else { return };
        selection
            .finalizers
            .lock()
            .extend(api.context.finalizers(&selection.resource));
        let wanted = (
            selection.finalizers.lock().clone(),
            cache.informer().namespaces(),
        );
        if wanted.0.is_empty() || wanted == self.watched {
            return;
        }
        self.watched = wanted.clone();
        self.strays.found.lock().clear();
        let (finalizers, namespaces) = wanted;
        let settings = Settings {
            namespaces: namespaces.into_iter().collect(),
            query: Query {
                labels: String::new(),
                fields: cache.query().fields.clone(),
                shape: Shape::Metadata,
            },
            name: Some(format!("{}/unselected", selection.resource)),
            is_private: true,
            ..Settings::default()
        };
        let selection = selection.clone();
        let informer =
            Informer::start(
                Some(api.clone()),
                api.endpoint.access(&["list", "watch"]),
                settings,
                IsStray,
                Box::new(move |_, json| {
                    Ok(decode_metadata(json)
                        .is_ok_and(|meta| is_stray(&meta, &selection, &finalizers)))
                }),
            );
        let cache = cache.clone();
        let changes = informer.subscribe(true).filter_map(move |delta| {
            let _keeps_it_running = &informer;
            let (cache, key) = (
                cache.clone(),
                reference(&delta.key, cache.dyntype().clone()),
            );
            async move {
                match (delta.before, delta.after) {
                    (_, Some(true)) => Some((key.clone(), read(&cache, &key).await)),
                    (Some(true), _) => Some((key, None)),
                    _ => None,
                }
            }
        });
        self.changes = changes.boxed().fuse();
    }
}

impl<K: Object> TriggerSource<ObjectRef<K>> for StrayWatch<K> {
    fn poll(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent<ObjectRef<K>>>) {
        if self.next_check <= Instant::now() {
            self.next_check = Instant::now() + CHECK_INTERVAL;
            self.check();
        }
        let Strays { cache, found, .. } = &self.strays;
        drain(&mut self.changes, cx, |(key, object)| match object {
            Some(object) => {
                found.lock().insert(key.clone(), object);
                events.push(SourceEvent::Changed(key, RunCause::Edit));
            }
            None => {
                found.lock().remove(&key);
                events.extend((!cache.peek_has(&key)).then_some(SourceEvent::Gone(key)));
            }
        });
    }
}

fn is_stray(meta: &ObjectMeta, selection: &Selection, finalizers: &BTreeSet<String>) -> bool {
    meta.deletion_timestamp.is_some()
        && meta.finalizers.iter().flatten().any(|it| {
            finalizers.contains(it)
                && Selection::recorded_on(meta, it).is_some_and(|it| selection.succeeds(it))
        })
        && labels::matches(&selection.labels, &meta.labels.clone().unwrap_or_default())
            != Some(true)
}

/// Reads a stray live, and retries until the server answers. A stray that does not decode is read again when it
/// changes.
async fn read<K: Object>(cache: &Cache<K>, key: &ObjectRef<K>) -> Option<Result<Arc<K>>> {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
    loop {
        let error = match cache.get_live(key).await {
            // An object of the same name may have taken its place, and is not ours.
            Ok(found) => {
                return found
                    .filter(|it| it.meta().deletion_timestamp.is_some())
                    .map(Ok);
            }
            Err(error) if error.kind() == ErrorKind::Invalid => return Some(Err(error)),
            Err(error) => error,
        };
        tracing::warn!(%key, %error, "cannot clean up after an object that has left the selector");
        tokio::time::sleep(backoff.next_pause()).await;
    }
}
