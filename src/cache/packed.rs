//! The objects of a compact cache: compressed JSON, which is decoded when it is read.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use ahash::{AHashMap, RandomState};
use parking_lot::Mutex;
use serde::{Deserialize, de::IgnoredAny};

use super::{Object, decoder, lifecycle::Lifecycle};
use crate::{
    Result,
    internal::{
        informer::Names,
        json::cursor::{Meta, decode_metadata},
    },
};

/// LZ4 looks back no further than this, so a longer dictionary would only slow each read.
const MAX_DICTIONARY: usize = 64 << 10;

/// Workloads that are gone are not swept out of a map that is smaller than this.
const MIN_SWEEP: usize = 64;

/// One version of one object.
pub(crate) struct Packed {
    compressed: Box<[u8]>,
    /// The length of the JSON.
    length: usize,
    /// A similar object, which this one was compressed against. It has no dictionary itself.
    dictionary: Option<Arc<Packed>>,
    pub(super) lifecycle: Lifecycle,
    names: Arc<Names>,
    has_warned: AtomicBool,
}

impl Packed {
    pub(super) fn decode<K: Object>(&self) -> Result<Arc<K>> {
        let json = self.json();
        let object = decoder::parse(&json).and_then(decoder::named);
        object.map(Arc::new).map_err(|why| {
            let meta = Meta::parse(&json).unwrap_or_default();
            let error = self.names.unreadable(&meta, &why);
            if !self.has_warned.swap(true, Relaxed) {
                self.names.warn(&error);
            }
            error
        })
    }

    fn json(&self) -> Vec<u8> {
        let json = match &self.dictionary {
            Some(dictionary) => lz4_flex::block::decompress_with_dict(
                &self.compressed,
                self.length,
                &dictionary.json(),
            ),
            None => lz4_flex::block::decompress(&self.compressed, self.length),
        };
        json.expect("we compressed these bytes ourselves")
    }

    /// `json`, compressed against this object, unless that gains too little to keep this alive for.
    fn compress_similar(&self, json: &[u8]) -> Option<Vec<u8>> {
        if self.length > 2 * json.len() {
            return None;
        }
        let compressed = lz4_flex::block::compress_with_dict(json, &self.json());
        // Alone, it would shrink about as much as this object did.
        let alone = json.len() as f64 * self.compressed.len() as f64 / self.length as f64;
        (compressed.len() as f64 <= alone / 2.0).then_some(compressed)
    }
}

/// Packs the objects of one cache.
///
/// The pods of a workload differ in little but their IDs, so one of them serves as the dictionary
/// of the others. Only those others keep it alive, so there are never more dictionaries than objects.
pub(super) struct Packer {
    names: Arc<Names>,
    /// `None` for Secrets. A dictionary outlives its object, and a deleted Secret must not linger.
    dictionaries: Option<Mutex<Dictionaries>>,
    hasher: RandomState,
}

/// The fields of an object's metadata that are read as it is packed.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Head {
    generate_name: Option<String>,
    generation: Option<i64>,
    deletion_timestamp: Option<IgnoredAny>,
}

impl Packer {
    pub(super) fn new(names: Names, holds_secrets: bool) -> Self {
        Self {
            names: Arc::new(names),
            dictionaries: (!holds_secrets).then(Mutex::default),
            hasher: RandomState::new(),
        }
    }

    pub(super) fn pack(&self, meta: &Meta<'_>, json: &[u8]) -> Arc<Packed> {
        // If this fails, so will every read of the object, with the reason.
        let head: Head = decode_metadata(json).unwrap_or_default();
        let lifecycle = Lifecycle::new(
            &meta.uid,
            head.generation,
            head.deletion_timestamp.is_some(),
        );
        let packed = |compressed: &[u8], dictionary| {
            Arc::new(Packed {
                // Shrinking the compressor's buffer in place would leave a hole after each object.
                compressed: compressed.into(),
                length: json.len(),
                dictionary,
                lifecycle,
                names: self.names.clone(),
                has_warned: AtomicBool::new(false),
            })
        };
        let alone = || packed(&lz4_flex::block::compress(json), None);
        let dictionaries = self.dictionaries.as_ref();
        let Some(dictionaries) = dictionaries.filter(|_| json.len() <= MAX_DICTIONARY) else {
            return alone();
        };

        // The objects of a namespace that have no generated name count as one workload.
        let workload = self.hasher.hash_one((&meta.namespace, head.generate_name));
        let dictionary = dictionaries.lock().get(workload);
        if let Some(dictionary) = dictionary
            && let Some(compressed) = dictionary.compress_similar(json)
        {
            return packed(&compressed, Some(dictionary));
        }
        // The workload is new or has changed, and its next object will be more like this one.
        let first = alone();
        dictionaries.lock().set(workload, &first);
        first
    }
}

/// The dictionary of each workload. Two workloads with one hash only compress less well.
#[derive(Default)]
struct Dictionaries {
    by_workload: AHashMap<u64, Weak<Packed>>,
    sweep_at: usize,
}

impl Dictionaries {
    fn get(&self, workload: u64) -> Option<Arc<Packed>> {
        self.by_workload.get(&workload)?.upgrade()
    }

    fn set(&mut self, workload: u64, dictionary: &Arc<Packed>) {
        if self.by_workload.len() >= self.sweep_at {
            self.by_workload.retain(|_, it| it.strong_count() > 0);
            self.sweep_at = MIN_SWEEP.max(2 * self.by_workload.len());
            self.by_workload.shrink_to(self.sweep_at);
        }
        self.by_workload
            .insert(workload, Arc::downgrade(dictionary));
    }
}

#[cfg(test)]
mod tests;
