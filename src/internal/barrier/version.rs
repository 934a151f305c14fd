//! Resource versions, as far as they can be compared.

use crate::internal::digest::digest;

/// A resource version that is a number. The versions of one resource are ordered, unless an extension API server
/// made them or etcd has been restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(u128);

impl Version {
    /// Returns `None` for anything but plain digits. The caller then falls back on a consistent list.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let is_plain = text.starts_with(|first| matches!(first, '1'..='9'));
        text.parse().ok().filter(|_| is_plain).map(Self)
    }
}

/// A resource version in eight bytes: the number itself if the version is numeric, and otherwise a digest, which
/// can be compared only for equality.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stamp(u64);

impl Stamp {
    const IS_DIGEST: u64 = 1 << 63;

    pub(crate) fn of(text: &str) -> Self {
        let number = Version::parse(text).and_then(|it| u64::try_from(it.0).ok());
        Self(
            number
                .filter(|it| *it < Self::IS_DIGEST)
                .unwrap_or_else(|| digest(text.as_bytes()) | Self::IS_DIGEST),
        )
    }

    /// False if either version has no order.
    pub(crate) fn is_at_least(self, other: Self) -> bool {
        self.0 >= other.0 && self.0 < Self::IS_DIGEST
    }

    pub(crate) fn is_after(self, other: Self) -> bool {
        self != other && self.is_at_least(other)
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
