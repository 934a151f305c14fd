//! One use of one key.

/// The key of a use that may be of any key.
pub(super) const ANY_KEY: &str = "*";

/// How a key is used, and so what breaks without it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Need {
    /// A required entry in a volume's `items`. Without the key, the whole volume freezes.
    Volume,
    /// A required `valueFrom`. Without the key, the container cannot start again.
    Env,
    /// A `subPath` that names, or may name, the key's file. Without the key, the container gets an
    /// empty directory. It holds a key that is there, and is not reported when the key is missing.
    SubPath,
}

/// One thing that would break without a key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyUse {
    holder: String,
    key: String,
    need: Need,
}

impl KeyUse {
    /// `holder` names the user for a person, as in `Pod/web-0`. The key `*` stands for every key.
    pub fn new(holder: impl Into<String>, key: impl Into<String>, need: Need) -> Self {
        Self {
            holder: holder.into(),
            key: key.into(),
            need,
        }
    }

    /// Who uses the key.
    pub fn holder(&self) -> &str {
        &self.holder
    }

    /// The key, or `*`.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// How it is used.
    pub fn need(&self) -> Need {
        self.need
    }
}
