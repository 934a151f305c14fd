//! An object as a cache holds it: compressed, and also decoded for as long as it is being read.
//!
//! 1. An object arrives compressed, and a read decodes it.
//! 2. The decoded copy joins a short queue of recent copies, and is dropped when it leaves that queue. So a scan
//!    that reads every object once never has many objects decoded.
//! 3. An object is "hot" if it has to be decoded a second time within about a minute, or if a list has decoded it.
//!    The copy of a hot object stays.
//! 4. Every 30 s, a sweep drops the copies that have not been read since the previous sweep.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{decoder::Decoder, lifecycle::Lifecycle, object::Object, packed::Packed};
use crate::{
    Result,
    internal::{informer::Names, json::cursor::Meta},
};

/// How many copies that are not hot stay decoded.
const RECENT: usize = 128;
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// The number of the first sweep. An object that has never been read has the number 0.
const FIRST_SWEEP: u32 = 2;

/// One version of an object.
#[derive(Clone)]
pub(crate) enum HeldObject<K> {
    Decoded(Arc<K>),
    Packed(Arc<Slot<K>>),
}

pub(crate) struct Slot<K> {
    copy: Mutex<Option<Arc<K>>>,
    /// The value of the pool's sweep counter when the object was last read.
    read_in: AtomicU32,
    has_warned: AtomicBool,
    lifecycle: Lifecycle,
    packed: Arc<Packed>,
    pool: Arc<Pool<K>>,
}

/// Who wants an object decoded.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reader {
    /// A read of this one object.
    Get,
    /// A list, which needs all its objects decoded at once anyway.
    List,
    /// A stream of changes, or a scan. Neither shows that the object will be wanted again.
    Passing,
}

/// The decoded copies of one cache.
pub(super) struct Pool<K> {
    pub decoder: Decoder<K>,
    names: Names,
    sweeps: AtomicU32,
    copies: Mutex<Copies<K>>,
}

struct Copies<K> {
    recent: VecDeque<Weak<Slot<K>>>,
    hot: Vec<Weak<Slot<K>>>,
    last_sweep: Instant,
}

impl<K: Object> HeldObject<K> {
    /// Decoding leaves spare room in every vector, and a clone has none.
    pub(super) fn decoded(object: &K) -> Self {
        Self::Decoded(Arc::new(object.clone()))
    }

    /// The decoded copy if one exists. Otherwise the packed object, which the caller must [decode](Self::decode).
    pub(super) fn read(&self) -> Self {
        match self {
            Self::Packed(slot) => slot.copy().map_or_else(|| self.clone(), Self::Decoded),
            Self::Decoded(_) => self.clone(),
        }
    }

    /// Decoding is slow, so call this after the table's lock has been released.
    pub(super) fn decode(self, reader: Reader) -> Result<Arc<K>> {
        match self {
            Self::Decoded(object) => Ok(object),
            Self::Packed(slot) => slot.decode(reader),
        }
    }

    /// Replaces the packed object by its decoded form. An object that does not decode stays packed, so reads still
    /// fail.
    pub(super) fn unpack(&mut self) -> Option<&mut Arc<K>> {
        *self = Self::Decoded(self.clone().decode(Reader::Passing).ok()?);
        match self {
            Self::Decoded(object) => Some(object),
            Self::Packed(_) => None,
        }
    }

    pub(super) fn lifecycle(&self) -> Lifecycle {
        match self {
            Self::Decoded(object) => Lifecycle::of(&**object),
            Self::Packed(slot) => slot.lifecycle,
        }
    }
}

impl<K: Object> Slot<K> {
    fn copy(&self) -> Option<Arc<K>> {
        let copy = self.copy.lock().clone()?;
        self.read_in.store(self.pool.sweeps.load(Relaxed), Relaxed);
        Some(copy)
    }

    fn decode(self: Arc<Self>, reader: Reader) -> Result<Arc<K>> {
        if let Some(copy) = self.copy.lock().clone() {
            return Ok(copy);
        }
        let object = self.parse()?;
        let sweeps = self.pool.sweeps.load(Relaxed);
        let was_read_lately =
            reader != Reader::Passing && self.read_in.swap(sweeps, Relaxed) + 1 >= sweeps;
        let is_hot = reader == Reader::List || was_read_lately;
        let object = Arc::new(if is_hot { object.clone() } else { object });
        Ok(self.pool.keep(&self, object, is_hot))
    }

    fn parse(&self) -> Result<K> {
        let json = self.packed.json();
        self.pool.decoder.decode(&json).map_err(|why| {
            let error = self
                .pool
                .names
                .unreadable(&Meta::parse(&json).unwrap_or_default(), &why);
            if !self.has_warned.swap(true, Relaxed) {
                self.pool.names.warn(&error);
            }
            error
        })
    }
}

impl<K: Object> Pool<K> {
    pub(super) fn new(decoder: Decoder<K>, names: Names) -> Self {
        let copies = Copies {
            recent: VecDeque::new(),
            hot: Vec::new(),
            last_sweep: Instant::now(),
        };
        Self {
            decoder,
            names,
            sweeps: AtomicU32::new(FIRST_SWEEP),
            copies: Mutex::new(copies),
        }
    }

    /// Holds an object that has arrived. `object` is its decoded form, if an index or a transform needed that.
    pub(super) fn hold(
        self: &Arc<Self>,
        packed: Arc<Packed>,
        lifecycle: Lifecycle,
        object: Option<K>,
    ) -> HeldObject<K> {
        let slot = Arc::new(Slot {
            copy: Mutex::new(None),
            read_in: AtomicU32::new(0),
            has_warned: AtomicBool::new(false),
            lifecycle,
            packed,
            pool: self.clone(),
        });
        if let Some(object) = object {
            self.keep(&slot, Arc::new(object), false);
        }
        HeldObject::Packed(slot)
    }

    /// Drops the copies that nobody has read for a while, if a sweep is due.
    pub(super) fn sweep(&self) {
        let mut copies = self.copies.lock();
        if copies.last_sweep.elapsed() < SWEEP_INTERVAL {
            return;
        }
        copies.last_sweep = Instant::now();
        let mut hot = std::mem::take(&mut copies.hot);
        let mut recent = std::mem::take(&mut copies.recent);
        drop(copies);

        let ended = self.sweeps.fetch_add(1, Relaxed);
        let stays = |slot: &Weak<Slot<K>>| {
            let Some(slot) = slot.upgrade() else {
                return false;
            };
            let is_in_use = slot.read_in.load(Relaxed) >= ended;
            if !is_in_use {
                slot.copy.lock().take();
            }
            is_in_use
        };
        hot.retain(stays);
        recent.retain(stays);
        let mut copies = self.copies.lock();
        copies.hot.extend(hot);
        copies.hot.extend(recent);
    }

    /// Gives a slot its copy. If another reader was faster, that reader's copy is returned.
    fn keep(&self, slot: &Arc<Slot<K>>, object: Arc<K>, is_hot: bool) -> Arc<K> {
        match &mut *slot.copy.lock() {
            Some(copy) => return copy.clone(),
            copy => *copy = Some(object.clone()),
        }
        let mut copies = self.copies.lock();
        if is_hot {
            copies.hot.push(Arc::downgrade(slot));
            return object;
        }
        copies.recent.push_back(Arc::downgrade(slot));
        let is_full = copies.recent.len() > RECENT;
        let oldest = copies.recent.pop_front_if(|_| is_full);
        drop(copies);
        if let Some(oldest) = oldest.and_then(|it| it.upgrade()) {
            oldest.copy.lock().take();
        }
        object
    }
}
