//! Sets up a cache.

use std::{
    fmt,
    sync::{Arc, atomic::AtomicBool},
};

use kube_client::core::NamespaceScope;

use super::{
    Cache,
    decoder::Decoder,
    held::Pool,
    intake::{IndexFn, Intake},
    object::{Object, is_cluster_scoped},
    objects::Objects,
    packed::Packer,
};
use crate::{
    Context, Error,
    internal::{
        client::{Endpoint, Shape},
        informer::{Informer, Names, Settings, Timeouts},
        json::cursor::Meta,
    },
};

impl<K: Object> Cache<K> {
    /// Begins a cache of a static kind. The cache watches the namespaces of its [`Context`], which for a plain
    /// `Client` is the whole cluster.
    pub fn builder(context: impl Into<Context>) -> CacheBuilder<K>
    where
        K::DynamicType: Default,
    {
        Self::builder_with(context, K::DynamicType::default())
    }

    /// Begins a cache of a kind that is known only at run time, such as a `DynamicObject`.
    pub fn builder_with(context: impl Into<Context>, dyntype: K::DynamicType) -> CacheBuilder<K> {
        CacheBuilder::new(Some(context.into()), dyntype)
    }
}

/// Sets up a [`Cache`].
#[must_use = "nothing is watched until start()"]
pub struct CacheBuilder<K: Object> {
    /// `None` for a test double.
    pub(crate) context: Option<Context>,
    dyntype: K::DynamicType,
    pub(crate) settings: Settings,
    /// The verbs that the component which owns this cache needs on the resource.
    pub(crate) verbs: &'static [&'static str],
    decoder: Decoder<K>,
    keep_managed_fields: bool,
    index_names: Vec<String>,
    indexes: Vec<IndexFn<K>>,
}

impl<K: Object> CacheBuilder<K> {
    pub(crate) fn new(context: Option<Context>, dyntype: K::DynamicType) -> Self {
        let scoping = context.as_ref().filter(|_| !is_cluster_scoped::<K>());
        let mut settings = scoping.map(Settings::of).unwrap_or_default();
        settings.query.shape = Shape::of::<K>();
        Self {
            context,
            dyntype,
            settings,
            verbs: &["get", "list", "watch"],
            decoder: Decoder {
                transforms: Vec::new(),
            },
            keep_managed_fields: false,
            index_names: Vec::new(),
            indexes: Vec::new(),
        }
    }

    /// Whether the cache would hold less of an object's content than the server does.
    pub(crate) fn shrinks(&self) -> bool {
        K::metadata_api() || !self.decoder.transforms.is_empty()
    }

    /// Watches only these namespaces. Each has its own watch, so Roles are enough and no ClusterRole is needed. An
    /// empty set or a bad name fails the gate with [`Invalid`](crate::ErrorKind::Invalid).
    pub fn namespaces(mut self, namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self
    where
        K::Scope: NamespaceScope,
    {
        self.settings.set_namespaces(namespaces);
        self
    }

    /// Watches the whole cluster, even if the operator works only in some namespaces. Such an operator must call
    /// this for a `DynamicObject` of a cluster-scoped kind.
    pub fn cluster_wide(mut self) -> Self {
        self.settings.namespaces = None;
        self
    }

    /// Treats the kind as having no objects while the server does not serve it, as when its CRD is not
    /// installed. By default that fails the gate. See [`Cache::is_served`].
    pub fn optional(mut self) -> Self {
        self.settings.is_optional = true;
        self
    }

    /// Sets the timeouts.
    pub fn timeouts(mut self, timeouts: Timeouts) -> Self {
        self.settings.timeouts = timeouts;
        self
    }

    /// Names the cache in logs, probes and metrics. The default is its resource.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = Some(name.into());
        self
    }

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
        self.keep_managed_fields = keep;
        self
    }

    /// Edits each object before it is indexed or read. Transforms run in the order given. They cannot
    /// change an object's name, namespace, UID or resource version.
    ///
    /// A transform runs again whenever the cache decodes the object again, so its result must depend
    /// only on the object. To keep a field out of this process's memory, leave it out of `K`.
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
        self.indexes
            .push(Box::new(move |object| keys(object).into_iter().collect()));
        self
    }

    /// Starts the cache's task on the current tokio runtime, and returns at once. Bad input fails
    /// the gate and every read with [`Invalid`](crate::ErrorKind::Invalid).
    pub fn start(self) -> Cache<K> {
        let Self {
            context,
            dyntype,
            settings,
            verbs,
            decoder,
            keep_managed_fields,
            index_names,
            indexes,
        } = self;
        let endpoint = Endpoint::of::<K>(&dyntype);
        let needs = endpoint.access(verbs);
        let holds_secrets = endpoint.group.is_empty() && endpoint.resource == "secrets";
        let api = context.map(|context| settings.client(&context, endpoint, verbs));
        let pool = Arc::new(Pool::new(
            decoder,
            Names::new(api.as_ref(), &needs, &settings),
        ));
        let holds_decoded = Arc::new(AtomicBool::new(holds_secrets));
        let objects = Objects::new(
            dyntype.clone(),
            indexes.len(),
            pool.clone(),
            holds_decoded.clone(),
        );
        let intake = Intake {
            keep_managed_fields,
            indexes,
            pool,
            packer: Packer::default(),
            holds_decoded,
        };
        let decode = Box::new(move |meta: &Meta<'_>, json: &[u8]| intake.take(meta, json));
        let query = settings.query.clone();
        let informer = Informer::start(api.clone(), needs, settings, objects, decode);
        if let Some(inventory) = informer.context().and_then(Context::inventory) {
            inventory.add_cache(informer.clone());
        }
        Cache {
            informer,
            api,
            query,
            dyntype,
            index_names: index_names.into(),
        }
    }
}

impl<K: Object> fmt::Debug for CacheBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBuilder")
            .field("settings", &self.settings)
            .field("indexes", &self.index_names)
            .finish()
    }
}
