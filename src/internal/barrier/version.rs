//! Resource versions, as far as they can be compared.

use crate::internal::digest::digest;

/// A resource version that is a number. Those of one resource are ordered, unless an extension
/// server made them or etcd has been restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(u128);

impl Version {
    /// `None` for anything but plain digits. Whoever gets `None` falls back on a consistent list.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let is_plain = text.starts_with(|first| matches!(first, '1'..='9'));
        text.parse().ok().filter(|_| is_plain).map(Self)
    }
}

/// What a cache remembers of each object's resource version: enough to recognize it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct VersionHash(u32);

impl VersionHash {
    pub(crate) fn of(text: &str) -> Self {
        Self(digest(text.as_bytes()) as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_version_is_newer_and_only_digits_are_ordered() {
        assert!(Version::parse("100") > Version::parse("99"));
        assert!(Version::parse("18446744073709551616") > Version::parse("18446744073709551615"));
        for text in ["", "0", "012", "+12", "-1", "1a", &"9".repeat(50)] {
            assert_eq!(Version::parse(text), None, "{text}");
        }
    }
}
