//! Decides how a cache holds each object that arrives, and computes its index keys.

use std::{
    borrow::Cow,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use serde::{Deserialize, de::IgnoredAny};

use super::{
    held::{HeldObject, Pool},
    lifecycle::Lifecycle,
    object::Object,
    objects::Stored,
    packed::Packer,
};
use crate::internal::json::cursor::{Meta, decode_metadata};

/// A transformed object is held decoded if its JSON compresses to more bytes than this. The JSON is from before the
/// transform, and the purpose of the transform may be to drop a large field.
const MAX_PACKED_BEFORE_TRANSFORM: usize = 2048;

pub(super) type IndexFn<K> = Box<dyn Fn(&K) -> Vec<String> + Send + Sync>;

pub(super) struct Intake<K> {
    pub keep_managed_fields: bool,
    pub indexes: Vec<IndexFn<K>>,
    pub pool: Arc<Pool<K>>,
    pub packer: Packer,
    /// Set for a cache of Secrets, and once kube's `Store` has been asked for. A Secret's random bytes do not
    /// compress, and a deleted Secret must not stay in memory as the compression dictionary of another Secret.
    pub holds_decoded: Arc<AtomicBool>,
}

/// The fields of an object's metadata that are read as it is packed.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PackingMeta {
    generate_name: Option<String>,
    generation: Option<i64>,
    deletion_timestamp: Option<IgnoredAny>,
}

impl<K: Object> Intake<K> {
    pub(super) fn take(&self, meta: &Meta<'_>, json: &[u8]) -> Result<Stored<K>, String> {
        let json = if self.keep_managed_fields {
            Cow::Borrowed(json)
        } else {
            meta.without_managed_fields(json)
        };
        let decoder = &self.pool.decoder;
        let holds_decoded = self.holds_decoded.load(Relaxed);
        let has_transform = !decoder.transforms.is_empty();
        let needs_decoding = holds_decoded || has_transform || !self.indexes.is_empty();
        let object = needs_decoding.then(|| decoder.decode(&json)).transpose()?;

        let mut keys = Vec::new();
        for (position, index) in self.indexes.iter().enumerate() {
            keys.extend(
                object
                    .iter()
                    .flat_map(index)
                    .map(|key| (position, key.into())),
            );
        }
        let held = match object {
            Some(object) if holds_decoded => HeldObject::decoded(&object),
            object => self.pack(meta, &json, object, has_transform),
        };
        Ok(Stored::new(held, keys))
    }

    fn pack(
        &self,
        meta: &Meta<'_>,
        json: &[u8],
        object: Option<K>,
        has_transform: bool,
    ) -> HeldObject<K> {
        // If this fails, so will every read of the object, with the reason.
        let head: PackingMeta = decode_metadata(json).unwrap_or_default();
        // The objects of a namespace that have no generated name count as one workload.
        let packed = self
            .packer
            .pack((&meta.namespace, &head.generate_name), json);
        match object {
            Some(object) if has_transform && packed.len() > MAX_PACKED_BEFORE_TRANSFORM => {
                HeldObject::decoded(&object)
            }
            object => {
                let lifecycle = Lifecycle::new(
                    &meta.uid,
                    head.generation,
                    head.deletion_timestamp.is_some(),
                );
                self.pool.hold(packed, lifecycle, object)
            }
        }
    }
}
