//! The keys and values of a ConfigMap or Secret, in a form that is the same for both kinds.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
};
use kube_client::Resource;
use serde::Serialize;

use self::sealed::Sealed;
pub(super) use self::sealed::{KeyMap, KeyValue};
use crate::{Error, Result, cache::Object};

/// A kind whose keys pods project: `ConfigMap` or `Secret`. It cannot be implemented for others.
pub trait Projectable:
    Object + Resource<DynamicType = ()> + Serialize + PartialEq + Sealed
{
}

impl Projectable for ConfigMap {}

impl Projectable for Secret {}

pub(super) mod sealed {
    use std::collections::BTreeMap;

    /// The value of one key. This type has no `Debug`, since the value may be secret.
    #[derive(Clone, PartialEq, Eq)]
    #[expect(missing_debug_implementations)]
    pub enum KeyValue {
        /// A value in a ConfigMap's `data`.
        Text(String),
        /// A value in a ConfigMap's `binaryData`, where environment variables do not look.
        Binary(Vec<u8>),
        /// A value in a Secret, which has one map for all of them.
        Secret(Vec<u8>),
    }

    /// An object's keys and their values.
    pub type KeyMap = BTreeMap<String, KeyValue>;

    pub trait Sealed {
        const KIND_NAME: &'static str;

        fn content(&self) -> crate::Result<KeyMap>;

        fn set_content(&mut self, content: KeyMap);

        /// How this kind stores a fallback, which the caller gives as bytes.
        fn fallback_value(bytes: Vec<u8>) -> KeyValue;

        fn is_immutable(&self) -> bool;

        /// Copies the fields of `desired` that are neither keys nor metadata.
        fn copy_other_fields(&mut self, _desired: &Self) {}
    }
}

impl KeyValue {
    /// How many bytes count towards the API server's limit.
    pub(super) fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Binary(bytes) | Self::Secret(bytes) => bytes.len(),
        }
    }

    /// Whether a container's `valueFrom` can read the value.
    pub(super) fn is_visible_to_env(&self) -> bool {
        !matches!(self, Self::Binary(_))
    }

    fn into_bytes(self) -> ByteString {
        match self {
            Self::Text(text) => ByteString(text.into_bytes()),
            Self::Binary(bytes) | Self::Secret(bytes) => ByteString(bytes),
        }
    }
}

impl Sealed for ConfigMap {
    const KIND_NAME: &'static str = "ConfigMap";

    fn content(&self) -> Result<KeyMap> {
        let mut content = KeyMap::new();
        for (key, text) in self.data.iter().flatten() {
            content.insert(key.clone(), KeyValue::Text(text.clone()));
        }
        for (key, ByteString(bytes)) in self.binary_data.iter().flatten() {
            if content.contains_key(key) {
                return Err(Error::invalid(format!(
                    "invalid key {key:?}: it is in both data and binaryData"
                )));
            }
            content.insert(key.clone(), KeyValue::Binary(bytes.clone()));
        }
        Ok(content)
    }

    fn set_content(&mut self, content: KeyMap) {
        let mut data = BTreeMap::new();
        let mut binary_data = BTreeMap::new();
        for (key, value) in content {
            if let KeyValue::Text(text) = value {
                data.insert(key, text);
            } else {
                binary_data.insert(key, value.into_bytes());
            }
        }
        self.data = unless_empty(data);
        self.binary_data = unless_empty(binary_data);
    }

    fn fallback_value(bytes: Vec<u8>) -> KeyValue {
        match String::from_utf8(bytes) {
            Ok(text) => KeyValue::Text(text),
            Err(not_text) => KeyValue::Binary(not_text.into_bytes()),
        }
    }

    fn is_immutable(&self) -> bool {
        self.immutable == Some(true)
    }
}

impl Sealed for Secret {
    const KIND_NAME: &'static str = "Secret";

    fn content(&self) -> Result<KeyMap> {
        let mut content = KeyMap::new();
        for (key, ByteString(bytes)) in self.data.iter().flatten() {
            content.insert(key.clone(), KeyValue::Secret(bytes.clone()));
        }
        // `stringData` comes second, because it wins on the server too.
        for (key, text) in self.string_data.iter().flatten() {
            content.insert(key.clone(), KeyValue::Secret(text.clone().into_bytes()));
        }
        Ok(content)
    }

    fn set_content(&mut self, content: KeyMap) {
        let data = content
            .into_iter()
            .map(|(key, value)| (key, value.into_bytes()));
        self.data = unless_empty(data.collect());
        self.string_data = None;
    }

    fn fallback_value(bytes: Vec<u8>) -> KeyValue {
        KeyValue::Secret(bytes)
    }

    fn is_immutable(&self) -> bool {
        self.immutable == Some(true)
    }

    fn copy_other_fields(&mut self, desired: &Self) {
        // The type cannot change. A different type is sent anyway, so that the server rejects it
        // and the user sees the error.
        if desired.type_.is_some() {
            self.type_.clone_from(&desired.type_);
        }
    }
}

/// The server omits an empty map. We must too, or an up-to-date object would not equal the stored
/// object.
fn unless_empty<V>(map: BTreeMap<String, V>) -> Option<BTreeMap<String, V>> {
    if map.is_empty() { None } else { Some(map) }
}
