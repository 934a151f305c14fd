//! Turns the JSON of an object into what a cache keeps of it.

use std::{
    borrow::Cow,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::{Object, held::Held, objects::Stored, packed::Packer};
use crate::internal::{json::cursor::Meta, text::decode_failure};

type Transform<K> = Box<dyn Fn(&mut K) + Send + Sync>;
type IndexFn<K> = Box<dyn Fn(&K) -> Vec<String> + Send + Sync>;
pub(super) type Encode<K> = fn(&K) -> serde_json::Result<Vec<u8>>;

pub(super) struct Decoder<K> {
    pub keep_managed_fields: bool,
    pub transforms: Vec<Transform<K>>,
    pub indexes: Vec<IndexFn<K>>,
    pub compact: Option<Compact<K>>,
}

/// What only a compact cache needs.
pub(super) struct Compact<K> {
    pub packer: Packer,
    pub encode: Encode<K>,
    /// kube's `Store` holds every object decoded, so packing one for it would be wasted.
    pub has_store: Arc<AtomicBool>,
}

impl<K: Object> Decoder<K> {
    pub(super) fn decode(&self, meta: &Meta<'_>, json: &[u8]) -> Result<Stored<K>, String> {
        let json = if self.keep_managed_fields {
            Cow::Borrowed(json)
        } else {
            meta.without_managed_fields(json)
        };
        let compact = self.compact.as_ref();
        let compact = compact.filter(|it| !it.has_store.load(Relaxed));
        if let Some(compact) = compact
            && self.transforms.is_empty()
            && self.indexes.is_empty()
        {
            let packed = compact.packer.pack(meta, &json);
            return Ok(Stored::new(Held::Packed(packed), Vec::new()));
        }

        let object = named(self.transformed(parse(&json)?, meta))?;
        let mut keys = Vec::new();
        for (position, index) in self.indexes.iter().enumerate() {
            keys.extend(index(&object).into_iter().map(|key| (position, key.into())));
        }
        let packed = compact.and_then(|compact| {
            if self.transforms.is_empty() {
                return Some(compact.packer.pack(meta, &json));
            }
            // An object that cannot be encoded is kept as it is.
            let transformed = (compact.encode)(&object).ok()?;
            Some(compact.packer.pack(meta, &transformed))
        });
        let held = match packed {
            Some(packed) => Held::Packed(packed),
            // Decoding leaves spare room in every vector, and a clone has none.
            None => Held::Decoded(Arc::new(object.clone())),
        };
        Ok(Stored::new(held, keys))
    }

    fn transformed(&self, mut object: K, meta: &Meta<'_>) -> K {
        if !self.transforms.is_empty() {
            for transform in &self.transforms {
                transform(&mut object);
            }
            restore_identity(&mut object, meta);
        }
        object
    }
}

pub(super) fn parse<K: Object>(json: &[u8]) -> Result<K, String> {
    // Checking UTF-8 once is faster than for each string.
    let text = std::str::from_utf8(json).map_err(|error| error.to_string())?;
    serde_json::from_str(text).map_err(|error| decode_failure(&error))
}

pub(super) fn named<K: Object>(object: K) -> Result<K, String> {
    match object.meta().name {
        Some(_) => Ok(object),
        None => Err("the type does not read metadata.name".into()),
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
