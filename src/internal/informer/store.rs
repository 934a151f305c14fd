//! The table and the health of an informer, as its reflectors fill them.

use parking_lot::RwLock;

use super::{
    handle::ReflectorHandle,
    health::InformerHealth,
    names::Names,
    table::{EventHandler, Table},
};
use crate::{
    Error, ErrorKind, Result,
    internal::{
        barrier::{Stamp, WriteTarget},
        client::{Query, ResourceClient},
        json::cursor::Meta,
        key::Key,
    },
};

/// Turns an object's bytes into what is kept of it. It runs outside every lock.
pub(crate) type Decode<V> = Box<dyn Fn(&Meta<'_>, &[u8]) -> Result<V, String> + Send + Sync>;

/// The key that records a read of "is this kind served?". It cannot collide, because no object has an empty name.
pub(super) fn presence_key(namespace: Option<&str>) -> Key {
    Key::new(namespace.unwrap_or_default(), "")
}

/// What a reflector writes to. It is a trait object, so that the reflector is compiled only once.
pub(super) trait Store: Send + Sync {
    fn health(&self) -> &InformerHealth;
    /// Returns whether the table has this object with the same content. If so, notes that the list `epoch`
    /// contained it.
    fn confirm(&self, epoch: u32, meta: &Meta<'_>, json: &[u8]) -> bool;
    fn apply(&self, reflector: &ReflectorHandle, epoch: u32, meta: &Meta<'_>, json: &[u8]);
    fn delete(&self, reflector: &ReflectorHandle, meta: &Meta<'_>);
    /// The list of `target` is complete, so the objects that it did not contain are removed.
    fn end_list(&self, reflector: &ReflectorHandle, target: &WriteTarget, epoch: u32);
    /// A list has shown whether the server serves the kind.
    fn note_served(&self, reflector: &ReflectorHandle, is_served: bool);
    /// The reflector has listed, and is watching.
    fn synced(&self, reflector: &ReflectorHandle);
    fn len(&self) -> usize;
    /// About a second has passed.
    fn tick(&self);
    /// Whether the next delete would leave the reflector with no object.
    fn holds_one(&self, reflector: &ReflectorHandle) -> bool;
    /// Whether `target` has objects, and the reflector has no others.
    fn holds_only(&self, reflector: &ReflectorHandle, target: &WriteTarget) -> bool;
    fn version(&self, namespace: &str, name: &str) -> Option<Stamp>;

    /// The names of the objects in `namespace`, if every one of them is terminating.
    fn all_terminating(&self, namespace: &str) -> Option<Vec<String>>;
    fn stop(&self, why: &str, is_unexpected: bool);
}

/// What the handles and the tasks of an informer share.
pub(super) struct Shared<H: EventHandler> {
    /// Where both are locked, this is locked before the health.
    pub table: RwLock<Table<H>>,
    pub health: InformerHealth,
    pub decode: Decode<H::Value>,
    pub names: Names,
    /// `None` for a test double.
    pub api: Option<ResourceClient>,
    pub query: Query,
    pub is_optional: bool,
}

impl<H: EventHandler> Shared<H> {
    /// Fails the gate for good, and ends every stream of changes.
    pub(super) fn end(&self, cause: Error, is_unexpected: bool) {
        self.health.end(cause, is_unexpected);
        self.table.write().close();
    }

    fn value(&self, meta: &Meta<'_>, json: &[u8]) -> Result<H::Value> {
        (self.decode)(meta, json).map_err(|why| {
            let error = self.names.unreadable(meta, &why);
            self.names.warn(&error);
            error
        })
    }
}

// The reflector of a namespace that was removed may still be running, and must not touch the objects of a newer
// reflector for that namespace. So each method checks under the table's lock that the reflector is active.
impl<H: EventHandler> Store for Shared<H> {
    fn health(&self) -> &InformerHealth {
        &self.health
    }

    fn confirm(&self, epoch: u32, meta: &Meta<'_>, json: &[u8]) -> bool {
        let table = self.table.read();
        table.confirm(meta, table.fingerprint(meta, json), epoch)
    }

    fn apply(&self, reflector: &ReflectorHandle, epoch: u32, meta: &Meta<'_>, json: &[u8]) {
        let table = self.table.read();
        let fingerprint = table.fingerprint(meta, json);
        // An unchanged object is not decoded again, which makes a relist cheap.
        if !reflector.is_active() || table.confirm(meta, fingerprint, epoch) {
            return;
        }
        drop(table);
        let value = self.value(meta, json);
        let mut table = self.table.write();
        if reflector.is_active() {
            let is_initial = !reflector.was_synced();
            table.insert(meta, fingerprint, epoch, is_initial, value);
        }
    }

    fn delete(&self, reflector: &ReflectorHandle, meta: &Meta<'_>) {
        let mut table = self.table.write();
        if reflector.is_active() {
            table.remove(
                &meta.namespace,
                &meta.name,
                Some(Stamp::of(&meta.resource_version)),
            );
        }
    }

    fn end_list(&self, reflector: &ReflectorHandle, target: &WriteTarget, epoch: u32) {
        let mut table = self.table.write();
        if reflector.is_active() {
            table.remove_older(target, epoch);
        }
    }

    fn note_served(&self, reflector: &ReflectorHandle, is_served: bool) {
        let mut table = self.table.write();
        if reflector.set_served(is_served) {
            table.note_presence(presence_key(None));
            table.note_presence(presence_key(reflector.namespace()));
        }
    }

    fn synced(&self, reflector: &ReflectorHandle) {
        if reflector.mark_synced() {
            self.table.write().complete_if(self.health.all_synced());
        }
    }

    fn len(&self) -> usize {
        self.table.read().len(None)
    }

    fn tick(&self) {
        self.table.read().handler.tick();
    }

    fn holds_one(&self, reflector: &ReflectorHandle) -> bool {
        let table = self.table.read();
        table.values(reflector.namespace()).take(2).count() == 1
    }

    fn holds_only(&self, reflector: &ReflectorHandle, target: &WriteTarget) -> bool {
        let table = self.table.read();
        let held = match &target.name {
            Some(name) => usize::from(table.get(&target.namespace, name).is_some()),
            None => table.len(Some(&target.namespace)),
        };
        held > 0 && held == table.len(reflector.namespace())
    }

    fn version(&self, namespace: &str, name: &str) -> Option<Stamp> {
        self.table.read().version(namespace, name)
    }

    fn all_terminating(&self, namespace: &str) -> Option<Vec<String>> {
        let table = self.table.read();
        let objects = table.spaces.get(namespace)?.iter();
        objects
            .map(|(name, entry)| {
                entry
                    .value
                    .as_ref()
                    .is_ok_and(H::is_terminating)
                    .then(|| name.to_string())
            })
            .collect()
    }

    fn stop(&self, why: &str, is_unexpected: bool) {
        let message = format!("the cache of {} has stopped: {why}", self.names.resource);
        self.end(Error::new(ErrorKind::Stopped, message), is_unexpected);
    }
}
