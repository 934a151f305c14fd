//! Reads only the resource versions of objects, to confirm what a cache has said.

use std::{collections::HashMap, hash::BuildHasher};

use kube_client::core::{DynamicObject, ObjectMeta};

use super::{Items, Query, ResourceClient, Shape, access_retry};
use crate::{
    Result,
    internal::{barrier::Stamp, key::Key},
    scope::LiveComparison,
};

/// The answer to some live reads.
#[derive(Default)]
pub(crate) struct LiveVersions {
    objects: HashMap<Key, LiveObject>,
    /// The resource version at which each namespace was read.
    read_at: Vec<(Option<String>, Stamp)>,
}

struct LiveObject {
    version: Stamp,
    uid: String,
}

impl LiveVersions {
    /// What a read of one object has found.
    pub(crate) fn of(key: &Key, found: Option<&ObjectMeta>) -> Self {
        let mut live = Self::default();
        if let Some(meta) = found {
            let version = Stamp::of(meta.resource_version.as_deref().unwrap_or_default());
            live.read_at
                .push((key.namespace().map(str::to_owned), version));
            live.objects.insert(
                key.clone(),
                LiveObject {
                    version,
                    uid: meta.uid.clone().unwrap_or_default(),
                },
            );
        }
        live
    }

    /// The version and the UID of an object, if it exists.
    pub(crate) fn get(&self, key: &Key) -> Option<(Stamp, &str)> {
        self.objects.get(key).map(|it| (it.version, &*it.uid))
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.objects.keys()
    }

    pub(crate) fn into_comparison(self, changed: Option<String>) -> LiveComparison {
        // The digest is compared only within this process.
        let hasher = ahash::RandomState::with_seeds(0, 0, 0, 0);
        let digests = self
            .objects
            .iter()
            .map(|(key, object)| BuildHasher::hash_one(&hasher, (key, object.version)));
        LiveComparison {
            changed,
            digest: digests.fold(0, u64::wrapping_add),
            versions: self.read_at,
        }
    }
}

impl Extend<Self> for LiveVersions {
    fn extend<I: IntoIterator<Item = Self>>(&mut self, others: I) {
        for other in others {
            self.objects.extend(other.objects);
            self.read_at.extend(other.read_at);
        }
    }
}

impl FromIterator<(Key, Stamp)> for LiveVersions {
    fn from_iter<I: IntoIterator<Item = (Key, Stamp)>>(objects: I) -> Self {
        let objects = objects.into_iter().map(|(key, version)| {
            (
                key,
                LiveObject {
                    version,
                    uid: String::new(),
                },
            )
        });
        Self {
            objects: objects.collect(),
            read_at: Vec::new(),
        }
    }
}

impl ResourceClient {
    /// Reads the metadata of one object with a GET.
    pub(crate) async fn version_of(&self, key: &Key) -> Result<LiveVersions> {
        let found: Option<DynamicObject> = self
            .get(key.namespace(), &key.name, Shape::Metadata)
            .await?;
        Ok(LiveVersions::of(key, found.as_ref().map(|it| &it.metadata)))
    }

    /// Reads the metadata of one object with a list, which finds it only within the selectors.
    pub(crate) async fn version_by_list(
        &self,
        key: &Key,
        selectors: &Query,
    ) -> Result<LiveVersions> {
        if selectors.only_name().is_some_and(|only| only != *key.name) {
            return Ok(LiveVersions::default());
        }
        self.versions_in(key.namespace(), &selectors.clone().with_name(&key.name))
            .await
    }

    /// Lists the metadata of the objects that match `selectors`.
    pub(crate) async fn versions_in(
        &self,
        namespace: Option<&str>,
        selectors: &Query,
    ) -> Result<LiveVersions> {
        let query = Query {
            shape: Shape::Metadata,
            ..selectors.clone()
        };
        let mut objects = HashMap::new();
        let items = Items {
            on_item: &mut |cursor| {
                let (meta, _) = cursor.object()?;
                let object = LiveObject {
                    version: Stamp::of(&meta.resource_version),
                    uid: meta.uid.into(),
                };
                objects.insert(Key::new(&meta.namespace, &meta.name), object);
                Ok(())
            },
            on_retry: &access_retry::ignore,
            own_backoff: false,
        };
        let version = self.list(namespace, &query, items).await?;
        Ok(LiveVersions {
            objects,
            read_at: vec![(namespace.map(str::to_owned), Stamp::of(&version))],
        })
    }
}
