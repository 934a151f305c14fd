//! Turns the JSON of an object into the user's type.

use super::object::Object;
use crate::internal::{json::cursor::Meta, text::decode_failure_in};

type Transform<K> = Box<dyn Fn(&mut K) + Send + Sync>;

pub(super) struct Decoder<K> {
    pub transforms: Vec<Transform<K>>,
}

impl<K: Object> Decoder<K> {
    /// The object after its transforms, or the reason why it does not decode.
    pub(super) fn decode(&self, json: &[u8]) -> Result<K, String> {
        // Checking UTF-8 once is faster than checking each string.
        let text = std::str::from_utf8(json).map_err(|error| error.to_string())?;
        let mut object: K =
            serde_json::from_str(text).map_err(|error| decode_failure_in::<K>(json, &error))?;
        if !self.transforms.is_empty() {
            self.transforms
                .iter()
                .for_each(|transform| transform(&mut object));
            restore_identity(&mut object, &Meta::parse(json).unwrap_or_default());
        }
        match object.meta().name {
            Some(_) => Ok(object),
            None => Err("the type does not read metadata.name".into()),
        }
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
