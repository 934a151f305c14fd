//! Describes a request in RBAC's words, for its errors.

use crate::{Access, Error, ErrorKind};

/// What a request asked for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call<'a> {
    pub verb: &'a str,
    pub group: &'a str,
    pub resource: &'a str,
    pub namespace: Option<&'a str>,
    pub name: Option<&'a str>,
}

impl Call<'_> {
    /// An error that starts with what could not be done.
    pub(crate) fn error(&self, kind: ErrorKind, why: &str) -> Error {
        let mut access = self.access(self.verb, self.resource);
        if let Some(name) = self.name {
            access = access.named(name);
        }
        Error::new(kind, format!("cannot {access}: {why}"))
    }

    pub(super) fn access(&self, verb: &str, resource: &str) -> Access {
        Access::new(self.group, resource, [verb]).in_scope(self.namespace)
    }
}
