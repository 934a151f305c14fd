//! The keys of a ConfigMap or Secret, in one form.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
};
use kube_client::Resource;
use serde::Serialize;

use self::sealed::Sealed;
pub(super) use self::sealed::{Content, Item};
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

    /// The value of one key. It has no `Debug`, since it may be secret.
    #[derive(Clone, PartialEq, Eq)]
    #[expect(missing_debug_implementations)]
    pub struct Item {
        pub bytes: Vec<u8>,
        /// Whether it is in a ConfigMap's `binaryData`, where environment variables do not look.
        pub binary: bool,
    }

    pub type Content = BTreeMap<String, Item>;

    pub trait Sealed {
        const KIND_NAME: &'static str;

        fn content(&self) -> crate::Result<Content>;
        fn set_content(&mut self, content: Content);
        fn is_immutable(&self) -> bool;
        /// Takes what else of `desired` matters, beside its keys and metadata.
        fn take_on(&mut self, _desired: &Self) {}
    }
}

impl Sealed for ConfigMap {
    const KIND_NAME: &'static str = "ConfigMap";

    fn content(&self) -> Result<Content> {
        let mut content: Content = text_items(&self.data).collect();
        for (key, ByteString(bytes)) in self.binary_data.iter().flatten() {
            if content
                .insert(
                    key.clone(),
                    Item {
                        bytes: bytes.clone(),
                        binary: true,
                    },
                )
                .is_some()
            {
                return Err(Error::invalid(format!(
                    "invalid key {key:?}: it is in both data and binaryData"
                )));
            }
        }
        Ok(content)
    }

    fn set_content(&mut self, content: Content) {
        let (mut data, mut binary) = (BTreeMap::new(), BTreeMap::new());
        for (key, item) in content {
            match String::from_utf8(item.bytes) {
                Ok(text) if !item.binary => drop(data.insert(key, text)),
                Ok(text) => drop(binary.insert(key, ByteString(text.into_bytes()))),
                Err(other) => drop(binary.insert(key, ByteString(other.into_bytes()))),
            }
        }
        (self.data, self.binary_data) = (unless_empty(data), unless_empty(binary));
    }

    fn is_immutable(&self) -> bool {
        self.immutable == Some(true)
    }
}

impl Sealed for Secret {
    const KIND_NAME: &'static str = "Secret";

    /// `stringData` wins, as it does on the server.
    fn content(&self) -> Result<Content> {
        let data = self.data.iter().flatten().map(|(key, value)| {
            (
                key.clone(),
                Item {
                    bytes: value.0.clone(),
                    binary: false,
                },
            )
        });
        Ok(data.chain(text_items(&self.string_data)).collect())
    }

    fn set_content(&mut self, content: Content) {
        self.data = unless_empty(
            content
                .into_iter()
                .map(|(key, item)| (key, ByteString(item.bytes)))
                .collect(),
        );
        self.string_data = None;
    }

    fn is_immutable(&self) -> bool {
        self.immutable == Some(true)
    }

    /// A change of type is for the server to refuse.
    fn take_on(&mut self, desired: &Self) {
        self.type_ = desired.type_.clone().or(self.type_.take());
    }
}

fn text_items(map: &Option<BTreeMap<String, String>>) -> impl Iterator<Item = (String, Item)> {
    map.iter().flatten().map(|(key, text)| {
        (
            key.clone(),
            Item {
                bytes: text.clone().into_bytes(),
                binary: false,
            },
        )
    })
}

/// The server omits an empty map, and a converged object must equal what it sends.
fn unless_empty<V>(map: BTreeMap<String, V>) -> Option<BTreeMap<String, V>> {
    Some(map).filter(|map| !map.is_empty())
}

/// The API server's limit on the values of one object, taken together.
pub(super) const MAX_SIZE: usize = 1 << 20;

pub(super) fn size(content: &Content) -> usize {
    content.values().map(|item| item.bytes.len()).sum()
}
