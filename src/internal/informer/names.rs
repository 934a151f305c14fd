//! What an informer is called in messages and logs.

use super::settings::Settings;
use crate::{
    Access, Error,
    internal::{client::ResourceClient, json::cursor::Meta, key::Key},
};

pub(crate) struct Names {
    pub resource: String,
    pub gate: String,
}

impl Names {
    pub(crate) fn new(api: Option<&ResourceClient>, needs: &Access, settings: &Settings) -> Self {
        let resource = match api {
            Some(api) => api.endpoint.to_string(),
            None => needs.resource().to_owned(),
        };
        let gate = settings.name.clone().unwrap_or_else(|| resource.clone());
        Self { resource, gate }
    }

    /// The answer to a read of an object that does not decode.
    pub(crate) fn unreadable(&self, meta: &Meta<'_>, why: &str) -> Error {
        let resource = &self.resource;
        let key = Key::new(&meta.namespace, &meta.name);
        Error::invalid(format!(
            "{resource} \"{key}\" exists, but does not decode: {why}"
        ))
    }

    pub(crate) fn warn(&self, unreadable: &Error) {
        let gate = self.gate.as_str();
        let error = unreadable.message();
        crate::internal::telemetry::unreadable(gate);
        tracing::warn!(gate, error, "an object cannot be read");
    }
}
