//! Reads of a cache. Each is recorded in the [scope](crate::scope) of the reconcile that makes it.

use std::sync::Arc;

use kube_runtime::reflector::ObjectRef;

use super::{
    Cache,
    held::{HeldObject, Reader},
    listing::{ListSnapshot, Readable},
    object::{Object, is_cluster_scoped, is_namespaced},
    objects::Objects,
};
use crate::{
    Error, Result,
    internal::{
        informer::{Key, Table},
        names,
    },
    scope::{Answer, IndexKey, Question, Scope},
};

impl<K: Object> Cache<K> {
    /// The object, or `None` if a synced cache does not have it.
    ///
    /// # Errors
    ///
    /// See the table on [`Cache`]. [`Invalid`](crate::ErrorKind::Invalid) if the reference has no
    /// name, or lacks a namespace that the kind needs.
    pub fn get(&self, reference: &ObjectRef<K>) -> Result<Option<Arc<K>>> {
        Scope::note_users_read();
        self.read_one(self.key_of(reference)?, Answer::Whole)
    }

    /// Every object in the cache's namespaces, in no particular order.
    ///
    /// # Errors
    ///
    /// The gate's cause, if any namespace cannot be read. [`Invalid`](crate::ErrorKind::Invalid),
    /// naming the object, if one does not decode; see [`list_readable`](Self::list_readable).
    pub fn list(&self) -> Result<Vec<Arc<K>>> {
        Scope::note_users_read();
        self.read_many(Question::List(None), Answer::Whole)
    }

    /// As [`list`](Self::list), within one namespace.
    ///
    /// # Errors
    ///
    /// As [`list`](Self::list), for that namespace alone.
    pub fn list_in(&self, namespace: &str) -> Result<Vec<Arc<K>>> {
        Scope::note_users_read();
        self.read_many(Question::List(valid(namespace)?), Answer::Whole)
    }

    /// The objects that [the index](super::CacheBuilder::index) of this name files under `key`.
    ///
    /// # Errors
    ///
    /// As [`list`](Self::list); [`Invalid`](crate::ErrorKind::Invalid) if there is no such index.
    pub fn by_index(&self, index: &str, key: &str) -> Result<Vec<Arc<K>>> {
        Scope::note_users_read();
        self.read_many(
            Question::Index(None, self.index_key(index, key)?),
            Answer::Whole,
        )
    }

    /// As [`by_index`](Self::by_index), within one namespace.
    ///
    /// # Errors
    ///
    /// As [`by_index`](Self::by_index), for that namespace alone.
    pub fn by_index_in(&self, namespace: &str, index: &str, key: &str) -> Result<Vec<Arc<K>>> {
        Scope::note_users_read();
        self.read_many(
            Question::Index(valid(namespace)?, self.index_key(index, key)?),
            Answer::Whole,
        )
    }

    /// The objects that decode, in one namespace or in all. If any object was left out, the calling
    /// reconcile removes nothing from then on.
    ///
    /// # Errors
    ///
    /// The cause, if a namespace cannot be read.
    pub fn list_readable(&self, namespace: Option<&str>) -> Result<Readable<K>> {
        Scope::note_users_read();
        let question = Question::List(namespace.map(valid).transpose()?.flatten());
        let mut readable = None;
        let whole = self
            .informer
            .tracked(question, Answer::Whole, find_many, |found| {
                readable
                    .insert(found.decode())
                    .unreadable()
                    .first()
                    .cloned()
                    .map_or(Ok(()), Err)
            });
        match (readable, whole) {
            (Some(readable), _) => Ok(readable),
            (None, whole) => Err(whole.expect_err("a read that succeeds has decoded its objects")),
        }
    }

    /// Whether the server serves this [optional](super::CacheBuilder::optional) kind. A newly installed CRD is
    /// noticed within about 10 s, and the reconciles that called this method then run again.
    ///
    /// # Errors
    ///
    /// The gate's cause, if the cache cannot tell.
    pub fn is_served(&self) -> Result<bool> {
        self.informer.is_served(None)
    }

    /// As [`get`](Self::get), for a read that this crate makes.
    pub(crate) fn read_one(&self, key: Key, answer: Answer) -> Result<Option<Arc<K>>> {
        let find = |table: &Table<Objects<K>>, question: &Question| match question {
            Question::Object(key) => find_one(table, key),
            _ => Ok(None),
        };
        self.informer
            .tracked(Question::Object(key), answer, find, decode_one)
    }

    pub(crate) fn read_many(&self, question: Question, answer: Answer) -> Result<Vec<Arc<K>>> {
        self.informer
            .tracked(question, answer, find_many, |found| found.decode().whole())
    }

    pub(crate) fn key_of(&self, reference: &ObjectRef<K>) -> Result<Key> {
        let mut namespace = namespace_of(reference)?;
        namespace.map(names::namespace).transpose()?;
        if !is_namespaced::<K>() && !is_cluster_scoped::<K>() {
            // Whether a dynamic kind is namespaced shows only in its objects.
            let table = self.informer.peek();
            if table.spaces.contains_key("") {
                namespace = None;
            } else if namespace.is_none() && !table.spaces.is_empty() {
                return Err(no_namespace(reference));
            }
        }
        Ok(Key::new(namespace.unwrap_or_default(), &reference.name))
    }

    pub(crate) fn index_key(&self, index: &str, key: &str) -> Result<IndexKey> {
        let position = self.index_names.iter().position(|it| it == index);
        let unknown = || {
            Error::invalid(format!(
                "invalid index {index:?}: the cache was built without it"
            ))
        };
        Ok((position.ok_or_else(unknown)?, key.into()))
    }
}

pub(crate) fn namespace_of<K: Object>(reference: &ObjectRef<K>) -> Result<Option<&str>> {
    names::segment(&reference.name)?;
    match reference.namespace.as_deref() {
        None if is_namespaced::<K>() => Err(no_namespace(reference)),
        namespace => Ok(namespace.filter(|_| !is_cluster_scoped::<K>())),
    }
}

pub(super) fn find_one<K: Object>(
    table: &Table<Objects<K>>,
    key: &Key,
) -> Result<Option<HeldObject<K>>> {
    let found = table.get(&key.namespace, &key.name);
    found
        .map(|it| it.as_ref().map(|it| it.object.read()).map_err(Error::clone))
        .transpose()
}

pub(super) fn decode_one<K: Object>(held: Option<HeldObject<K>>) -> Result<Option<Arc<K>>> {
    held.map(|it| it.decode(Reader::Get)).transpose()
}

pub(super) fn found<K: Object>(table: &Table<Objects<K>>, question: &Question) -> ListSnapshot<K> {
    let namespace = question.namespace();
    let unreadable = table.unreadable(namespace);
    match question {
        Question::Index(_, index_key) => table.handler.lookup(index_key, namespace, unreadable),
        _ => ListSnapshot::new(
            table.values(namespace).flatten().map(|it| &it.object),
            table.len(namespace),
            unreadable,
        ),
    }
}

fn find_many<K: Object>(table: &Table<Objects<K>>, question: &Question) -> Result<ListSnapshot<K>> {
    Ok(found(table, question))
}

fn valid(namespace: &str) -> Result<Option<Arc<str>>> {
    names::namespace(namespace).map(|()| Some(namespace.into()))
}

fn no_namespace<K: Object>(reference: &ObjectRef<K>) -> Error {
    Error::invalid(format!(
        "invalid reference {reference}: it has no namespace"
    ))
}
