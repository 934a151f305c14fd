//! Sets up a cache, and says how its objects are decoded.

use std::{borrow::Cow, fmt, sync::Arc};

use kube_client::{Client, core::NamespaceScope};

use super::{
    Cache, Object,
    objects::{Objects, Stored},
};
use crate::{
    Error,
    internal::{
        client::{Endpoint, ResourceClient, Shape},
        informer::{Informer, Settings, common_settings},
        json::cursor::Meta,
        text::decode_failure,
    },
};

type Transform<K> = Box<dyn Fn(&mut K) + Send + Sync>;
type IndexFn<K> = Box<dyn Fn(&K) -> Vec<String> + Send + Sync>;

/// Sets up a [`Cache`].
#[must_use = "nothing is watched until start()"]
pub struct CacheBuilder<K: Object> {
    client: Option<Client>,
    dyntype: K::DynamicType,
    pub(crate) settings: Settings,
    decoder: Decoder<K>,
    index_names: Vec<String>,
}

struct Decoder<K> {
    keep_managed_fields: bool,
    transforms: Vec<Transform<K>>,
    indexes: Vec<IndexFn<K>>,
}

impl<K: Object> CacheBuilder<K> {
    pub(crate) fn new(client: impl Into<Option<Client>>, dyntype: K::DynamicType) -> Self {
        let mut settings = Settings::default();
        settings.query.shape = Shape::of::<K>();
        let decoder = Decoder {
            keep_managed_fields: false,
            transforms: Vec::new(),
            indexes: Vec::new(),
        };
        Self {
            client: client.into(),
            dyntype,
            settings,
            decoder,
            index_names: Vec::new(),
        }
    }

    /// Whether the cache would hold less of an object's content than the server does.
    pub(crate) fn shrinks(&self) -> bool {
        K::metadata_api() || !self.decoder.transforms.is_empty()
    }

    common_settings!(K::Scope: NamespaceScope);

    /// Keeps only objects that match a label selector, such as `app=web,tier!=db`. An object that
    /// stops matching looks deleted, though it still exists.
    pub fn labels(mut self, selector: impl Into<String>) -> Self {
        self.settings.query.labels = selector.into();
        self
    }

    /// Keeps only objects that match a field selector, such as `metadata.name=tls`.
    pub fn fields(mut self, selector: impl Into<String>) -> Self {
        self.settings.query.fields = selector.into();
        self
    }

    /// Keeps `metadata.managedFields`. By default it is dropped unread: it is about half of an
    /// object's memory, and few operators look at it.
    pub fn keep_managed_fields(mut self, keep: bool) -> Self {
        self.decoder.keep_managed_fields = keep;
        self
    }

    /// Shrinks each object before it is indexed and stored. Transforms run in the order given, on
    /// the cache's task; they cannot change an object's name, namespace, UID or resource version.
    pub fn transform(mut self, transform: impl Fn(&mut K) + Send + Sync + 'static) -> Self {
        self.decoder.transforms.push(Box::new(transform));
        self
    }

    /// Adds an index that files each object under the keys that `keys` returns for it.
    ///
    /// ```no_run
    /// # use k8s_openapi::api::core::v1::Pod;
    /// # use kube_steady::Cache;
    /// # fn run(client: kube::Client) -> kube_steady::Result<()> {
    /// let pods = Cache::<Pod>::builder(client)
    ///     .index("config-map", |pod| {
    ///         let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    ///         volumes.filter_map(|volume| Some(volume.config_map.as_ref()?.name.clone())).collect::<Vec<_>>()
    ///     })
    ///     .start();
    /// let users = pods.by_index_in("shop", "config-map", "settings")?;
    /// # Ok(()) }
    /// ```
    pub fn index<I>(
        mut self,
        name: impl Into<String>,
        keys: impl Fn(&K) -> I + Send + Sync + 'static,
    ) -> Self
    where
        I: IntoIterator<Item = String>,
    {
        let name = name.into();
        if self.index_names.contains(&name) {
            self.settings.invalid = Some(Error::invalid(format!(
                "invalid index {name:?}: it is declared twice"
            )));
        }
        self.index_names.push(name);
        self.decoder
            .indexes
            .push(Box::new(move |object| keys(object).into_iter().collect()));
        self
    }

    /// Starts the cache's task on the current tokio runtime, and returns at once. Bad input fails
    /// the gate and every read with [`Invalid`](crate::ErrorKind::Invalid).
    pub fn start(self) -> Cache<K> {
        let Self {
            client,
            dyntype,
            settings,
            decoder,
            index_names,
        } = self;
        let endpoint = Endpoint::of::<K>(&dyntype);
        let needs = endpoint.access(&["list", "watch"]);
        let live = client.map(|client| ResourceClient {
            client,
            endpoint,
            timeout: settings.timeouts.request,
        });
        let objects = Objects::new(dyntype.clone(), index_names);
        let decode = Box::new(move |meta: &Meta<'_>, json: &[u8]| decoder.decode(meta, json));
        Cache {
            query: settings.query.clone(),
            informer: Informer::start(live.clone(), needs, settings, objects, decode),
            live,
            dyntype,
        }
    }
}

impl<K: Object> Decoder<K> {
    fn decode(&self, meta: &Meta<'_>, json: &[u8]) -> Result<Stored<K>, String> {
        let json = if self.keep_managed_fields {
            Cow::Borrowed(json)
        } else {
            meta.without_managed_fields(json)
        };
        // Checking UTF-8 once is faster than for each string.
        let text = std::str::from_utf8(&json).map_err(|error| error.to_string())?;
        let mut object: K = serde_json::from_str(text).map_err(|error| decode_failure(&error))?;
        if !self.transforms.is_empty() {
            for transform in &self.transforms {
                transform(&mut object);
            }
            restore_identity(&mut object, meta);
        }
        if object.meta().name.is_none() {
            return Err("the type does not read metadata.name".into());
        }
        let mut keys = Vec::new();
        for (position, index) in self.indexes.iter().enumerate() {
            keys.extend(index(&object).into_iter().map(|key| (position, key.into())));
        }
        Ok(Stored {
            // Decoding leaves spare room in every vector, and a clone has none.
            object: Arc::new(object.clone()),
            keys: keys.into(),
        })
    }
}

/// Undoes whatever a transform did to the fields that identify an object.
fn restore_identity(object: &mut impl Object, original: &Meta<'_>) {
    let present = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let meta = object.meta_mut();
    meta.name = present(&original.name);
    meta.namespace = present(&original.namespace);
    meta.uid = present(&original.uid);
    meta.resource_version = present(&original.resource_version);
}

impl<K: Object> fmt::Debug for CacheBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBuilder")
            .field("settings", &self.settings)
            .field("indexes", &self.index_names)
            .finish()
    }
}
