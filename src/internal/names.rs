//! Checks for every name that comes from outside, before it can reach a URL.

use crate::{Error, Result, internal::text::excerpt};

/// A namespace: a DNS label. An empty one would mean "all namespaces".
pub(crate) fn namespace(name: &str) -> Result<()> {
    let rule = "at most 63 lower-case letters, digits and '-', with no '-' at either end";
    check(name.len() <= 63 && is_label(name), "namespace", name, rule)
}

/// The name of a pod, ConfigMap, Secret or Lease: a DNS subdomain.
pub(crate) fn subdomain(what: &str, name: &str) -> Result<()> {
    let rule = "at most 253 lower-case letters, digits, '-' and '.', with a letter or digit at \
                each end and around each '.'";
    check(
        name.len() <= 253 && name.split('.').all(is_label),
        what,
        name,
        rule,
    )
}

/// The name of an object of any kind. RBAC objects allow almost anything.
pub(crate) fn segment(name: &str) -> Result<()> {
    let valid = !matches!(name, "" | "." | "..") && !name.contains(['/', '%']);
    check(
        valid,
        "object name",
        name,
        "not empty, '.' or '..', and with no '/' or '%'",
    )
}

/// The name with which a reconciler labels its objects: a label value.
pub(crate) fn owner(name: &str) -> Result<()> {
    let ends = [name.chars().next(), name.chars().next_back()];
    let valid = name.len() <= 63
        && name.bytes().all(is_key_byte)
        && ends
            .iter()
            .all(|end| end.is_some_and(|it| it.is_ascii_alphanumeric()));
    check(
        valid,
        "owner",
        name,
        "1 to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end",
    )
}

/// A finalizer. The names without a domain are Kubernetes' own.
pub(crate) fn finalizer(name: &str) -> Result<()> {
    let valid = name
        .split_once('/')
        .is_some_and(|(domain, rest)| subdomain("", domain).and(owner(rest)).is_ok());
    let rule = "a domain, a '/' and a name of at most 63 characters, as in example.com/cleanup";
    check(valid, "finalizer", name, rule)
}

/// A key of a ConfigMap or Secret.
pub(crate) fn key(name: &str) -> Result<()> {
    let valid = (1..=253).contains(&name.len())
        && name.bytes().all(is_key_byte)
        && name != "."
        && !name.starts_with("..");
    check(
        valid,
        "key",
        name,
        "1 to 253 letters, digits, '-', '_' and '.', not '.', and not starting with '..'",
    )
}

fn is_key_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.')
}

fn is_label(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && !text.ends_with('-')
        && text
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

fn check(valid: bool, what: &str, name: &str, rule: &str) -> Result<()> {
    if valid {
        Ok(())
    } else {
        Err(Error::invalid(format!(
            "invalid {what} {:?}: it must be {rule}",
            shown(name)
        )))
    }
}

/// The name as an error quotes it. Stray white space is often the mistake, so the name is left as
/// it is unless it is very long.
fn shown(name: &str) -> String {
    if name.len() > 300 {
        excerpt(name, 300)
    } else {
        name.to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_what_would_change_a_url() {
        for bad in [
            "", ".", "..", "a/b", "a?b", "a b", "A", "-a", "a-", "a%2fb", "é", "a\n",
        ] {
            assert!(namespace(bad).is_err(), "{bad:?}");
            assert!(subdomain("pod", bad).is_err(), "{bad:?}");
        }
        for bad in ["", ".", "..", "a/b", "a%2fb"] {
            assert!(segment(bad).is_err(), "{bad:?}");
        }
        assert!(
            namespace("a.b").is_err()
                && subdomain("pod", "a.b-0").is_ok()
                && segment("system:a?b").is_ok()
        );
    }

    #[test]
    fn holds_the_length_limits() {
        let long = |n| "a".repeat(n);
        assert!(namespace(&long(63)).is_ok() && namespace(&long(64)).is_err());
        assert!(owner(&long(63)).is_ok() && owner(&long(64)).is_err());
        assert!(subdomain("pod", &long(253)).is_ok() && subdomain("pod", &long(254)).is_err());
        assert!(key(&long(253)).is_ok() && key(&long(254)).is_err());
    }

    #[test]
    fn knows_keys_and_owners() {
        assert!(["ca.pem", ".env", "A_b-1"].iter().all(|it| key(it).is_ok()));
        assert!(
            ["", ".", "..data", "a/b", "a b"]
                .iter()
                .all(|it| key(it).is_err())
        );
        assert!(owner("My_operator.v1").is_ok());
        assert!(["", "-a", "a.", "a/b"].iter().all(|it| owner(it).is_err()));
    }
}
