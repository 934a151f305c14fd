//! Compresses the JSON of each object, with a similar object as the dictionary.

use std::{
    hash::Hash,
    sync::{Arc, Weak},
};

use ahash::{AHashMap, RandomState};
use parking_lot::Mutex;

/// LZ4 looks back no further than this, so a longer dictionary would only slow each read.
const MAX_DICTIONARY: usize = 64 << 10;

/// The entries of workloads that are gone are not removed while the map is smaller than this.
const MIN_SWEEP: usize = 64;

/// The JSON of one version of one object.
pub(super) struct Packed {
    compressed: Box<[u8]>,
    /// The length of the JSON.
    length: usize,
    /// The similar object that served as the compression dictionary. That object has no dictionary itself.
    dictionary: Option<Arc<Packed>>,
}

impl Packed {
    /// The length after compression.
    pub(super) fn len(&self) -> usize {
        self.compressed.len()
    }

    pub(super) fn json(&self) -> Vec<u8> {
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

    /// Compresses `json` with this object as the dictionary. Returns `None` if the gain is too small to justify
    /// keeping this object in memory.
    fn compress_similar(&self, json: &[u8]) -> Option<Vec<u8>> {
        if self.length > 2 * json.len() {
            return None;
        }
        let compressed = lz4_flex::block::compress_with_dict(json, &self.json());
        // Without a dictionary, `json` would shrink by about the same ratio as this object did.
        let alone = json.len() as f64 * self.compressed.len() as f64 / self.length as f64;
        (compressed.len() as f64 <= alone / 2.0).then_some(compressed)
    }
}

/// Packs the objects of one cache.
///
/// The pods of a workload differ in little but their IDs, so one pod serves as the dictionary of the others. A
/// dictionary lives only as long as an object uses it, so there are never more dictionaries than objects.
#[derive(Default)]
pub(super) struct Packer {
    dictionaries: Mutex<Dictionaries>,
    hasher: RandomState,
}

impl Packer {
    pub(super) fn pack(&self, workload: impl Hash, json: &[u8]) -> Arc<Packed> {
        let packed = |compressed: &[u8], dictionary| {
            Arc::new(Packed {
                // Shrinking the compressor's buffer in place would leave a hole after each object.
                compressed: compressed.into(),
                length: json.len(),
                dictionary,
            })
        };
        let alone = || packed(&lz4_flex::block::compress(json), None);
        if json.len() > MAX_DICTIONARY {
            return alone();
        }

        let workload = self.hasher.hash_one(workload);
        let dictionary = self.dictionaries.lock().get(workload);
        if let Some(dictionary) = dictionary
            && let Some(compressed) = dictionary.compress_similar(json)
        {
            return packed(&compressed, Some(dictionary));
        }
        // The workload is new or has changed, and its next object will be more like this one.
        let first = alone();
        self.dictionaries.lock().set(workload, &first);
        first
    }
}

/// The dictionary of each workload, by the workload's hash. A hash collision only makes compression worse.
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
