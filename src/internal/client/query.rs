//! What a list or a watch asks for.

use kube_client::{
    Resource,
    api::{ListParams, WatchParams},
};

use crate::{Access, Error, ErrorKind};

/// The field selector for pods that may still run.
pub(crate) const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";

const JSON: &str = "application/json";

/// How much of each object the server is asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Shape {
    #[default]
    Whole,
    Metadata,
}

// Unlike kube's own headers for metadata, these also accept the whole object, which is all that
// some aggregated servers can send.
impl Shape {
    pub(crate) fn of<K: Resource>() -> Self {
        if K::metadata_api() {
            Self::Metadata
        } else {
            Self::Whole
        }
    }

    pub(super) fn accept_object(self) -> &'static str {
        match self {
            Self::Whole => JSON,
            Self::Metadata => {
                "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"
            }
        }
    }

    pub(super) fn accept_list(self) -> &'static str {
        match self {
            Self::Whole => JSON,
            Self::Metadata => {
                "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
            }
        }
    }
}

/// What a list or a watch selects. An empty selector selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Query {
    pub labels: String,
    pub fields: String,
    pub shape: Shape,
}

impl Query {
    pub(crate) fn has_selector(&self) -> bool {
        !self.labels.is_empty() || !self.fields.is_empty()
    }

    /// Selects only the objects that also match this label selector.
    pub(crate) fn with_labels(mut self, selector: &str) -> Self {
        if !self.labels.is_empty() {
            self.labels.push(',');
        }
        self.labels.push_str(selector);
        self
    }

    /// Selects only the object of this name.
    pub(crate) fn with_name(mut self, name: &str) -> Self {
        if !self.fields.is_empty() {
            self.fields.push(',');
        }
        self.fields.push_str("metadata.name=");
        for char in name.chars() {
            if matches!(char, '\\' | ',' | '=') {
                self.fields.push('\\');
            }
            self.fields.push(char);
        }
        self
    }

    /// Narrows `access` to one name, if the field selector requires that name. The authorizer treats such a list or
    /// watch as a request for that object.
    pub(crate) fn narrow(&self, access: Access) -> Access {
        match self.only_name() {
            Some(name) => access.named(name),
            None => access,
        }
    }

    pub(crate) fn only_name(&self) -> Option<String> {
        // In a field selector a backslash escapes a comma, an equals sign or another backslash.
        let mut terms = vec![String::new()];
        let mut chars = self.fields.chars();
        while let Some(char) = chars.next() {
            match char {
                ',' => terms.push(String::new()),
                '\\' => terms.last_mut()?.extend(chars.next()),
                _ => terms.last_mut()?.push(char),
            }
        }
        let name = terms.iter().find_map(|term| {
            let name = term.strip_prefix("metadata.name==");
            name.or_else(|| term.strip_prefix("metadata.name="))
        })?;
        crate::internal::names::segment(name).ok()?;
        Some(name.to_owned())
    }

    pub(super) fn list_params(&self) -> ListParams {
        ListParams {
            label_selector: unless_empty(&self.labels),
            field_selector: unless_empty(&self.fields),
            ..ListParams::default()
        }
    }

    pub(super) fn watch_params(&self) -> WatchParams {
        WatchParams {
            label_selector: unless_empty(&self.labels),
            field_selector: unless_empty(&self.fields),
            ..WatchParams::default()
        }
    }

    /// Adds the selectors to an `Invalid` error, which may be about them. The server does not always quote them.
    pub(super) fn blame(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Invalid || !self.has_selector() {
            return error;
        }
        let Self { labels, fields, .. } = self;
        let message = error.message();
        Error::invalid(format!(
            "{message} (label selector {labels:?}, field selector {fields:?})"
        ))
    }
}

fn unless_empty(selector: &str) -> Option<String> {
    (!selector.is_empty()).then(|| selector.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_selector_that_requires_one_name_narrows_the_rights() {
        for (fields, name) in [
            ("metadata.name=tls", Some("tls")),
            ("type=Opaque,metadata.name==tls", Some("tls")),
            (r"metadata.name=a\,b", Some("a,b")),
            ("metadata.name!=tls", None),
            ("metadata.name=", None),
            ("metadata.namespace=tls", None),
            (r"type=a\,metadata.name=tls", None),
        ] {
            let query = Query {
                fields: fields.into(),
                ..Query::default()
            };
            assert_eq!(query.only_name().as_deref(), name, "{fields}");
        }
    }
}
