//! A server's address, as people type it.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
    path::PathBuf,
};

use http::uri::{Authority, PathAndQuery};

use crate::{Error, Result};

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Address {
    /// The scheme, the host and any path prefix, with no trailing slash.
    pub base: String,
    /// The Unix socket to connect to, in place of the host in `base`.
    pub socket: Option<PathBuf>,
}

/// Which addresses are connected to with TLS. A Unix socket never is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UseTls {
    /// Only an address that starts with `https://`.
    IfNamed,
    /// As `IfNamed`, and also an address with no scheme whose host is not loopback.
    IfRemote,
    /// As `IfNamed`, and also any address with no scheme.
    ByDefault,
    /// Every address, even one that starts with `http://`.
    Always,
}

impl Address {
    /// `product` is what the server is called in an error.
    pub(crate) fn parse(product: &str, text: &str, use_tls: UseTls) -> Result<Self> {
        let text = text.trim();
        let (scheme, rest) = match text.split_once("://") {
            Some((scheme, rest)) => (Some(scheme.to_ascii_lowercase()), rest),
            None => (None, text),
        };
        if scheme.as_deref() == Some("unix") && !rest.is_empty() {
            return Ok(Self {
                base: "http://localhost".into(),
                socket: Some(rest.into()),
            });
        }
        // An address with `@` or `?` may hold a password or a token, so the message does not quote
        // it.
        if text.contains(['@', '?']) {
            return Err(Error::invalid(format!(
                "invalid {product} address: it may hold no credentials and no query"
            )));
        }
        let invalid =
            |why: &str| Error::invalid(format!("invalid {product} address {text:?}: {why}"));
        let (authority, path) = split_before(rest, '/');
        let scheme = match (scheme.as_deref(), use_tls) {
            (Some("https"), _) | (Some("http") | None, UseTls::Always) => "https",
            (None, UseTls::ByDefault) => "https",
            (None, UseTls::IfRemote) if !is_loopback(authority) => "https",
            (Some("http") | None, _) => "http",
            _ => {
                let why = "it must be host:port, an http:// or https:// URL, or unix://path";
                return Err(invalid(why));
            }
        };
        check_authority(authority).map_err(invalid)?;
        let path = path.trim_end_matches('/');
        if !path.is_empty() && !is_plain_path(path) {
            return Err(invalid("its path is not valid in a URL"));
        }
        Ok(Self {
            base: format!("{scheme}://{authority}{path}"),
            socket: None,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.socket {
            Some(path) => write!(f, "unix://{}", path.display()),
            None => f.write_str(&self.base),
        }
    }
}

fn is_loopback(authority: &str) -> bool {
    let Ok(authority) = authority.parse::<Authority>() else {
        return false;
    };
    let host = authority.host().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Splits `text` in front of the first `separator`. With none, the second part is empty.
fn split_before(text: &str, separator: char) -> (&str, &str) {
    text.split_at(text.find(separator).unwrap_or(text.len()))
}

/// Whether all of `path` is a URL's path. The parser alone would silently drop a fragment.
fn is_plain_path(path: &str) -> bool {
    let parsed = path.parse::<PathAndQuery>();
    path.is_ascii() && parsed.is_ok_and(|parsed| parsed.path() == path)
}

/// `http`'s parser accepts too much, such as an unexpanded `$(HOST_IP)` or a port of 99999.
fn check_authority(authority: &str) -> Result<(), &'static str> {
    let bracketed = authority
        .strip_prefix('[')
        .and_then(|rest| rest.split_once(']'));
    let (host_is_valid, after_host) = match bracketed {
        Some((host, rest)) => (host.parse::<Ipv6Addr>().is_ok(), rest),
        None if authority.matches(':').count() > 1 => {
            return Err("an IPv6 address needs brackets, as in [::1]:8500");
        }
        None => {
            let (host, rest) = split_before(authority, ':');
            (is_host_name(host), rest)
        }
    };
    if !host_is_valid || authority.parse::<Authority>().is_err() {
        return Err("its host is missing or not valid");
    }
    if !after_host.is_empty() && !after_host.strip_prefix(':').is_some_and(is_port) {
        return Err("its port is not a number from 1 to 65535");
    }
    Ok(())
}

fn is_host_name(host: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    !host.is_empty() && host.bytes().all(is_allowed)
}

fn is_port(text: &str) -> bool {
    // `parse` alone would accept a leading `+`.
    let is_digits = text.bytes().all(|byte| byte.is_ascii_digit());
    is_digits && text.parse::<u16>().is_ok_and(|port| port > 0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::internal::properties::{check_address, seeded};

    fn parse(text: &str, require_tls: bool) -> Result<Address> {
        let use_tls = if require_tls {
            UseTls::Always
        } else {
            UseTls::IfNamed
        };
        Address::parse("Consul", text, use_tls)
    }

    #[test]
    fn reads_what_people_type() {
        for (text, tls, base) in [
            ("127.0.0.1:8500", false, "http://127.0.0.1:8500"),
            ("consul:8501", true, "https://consul:8501"),
            (" HTTP://consul:8500/\n", false, "http://consul:8500"),
            ("http://consul:8501", true, "https://consul:8501"),
            (
                "https://example.test/mesh/consul//",
                false,
                "https://example.test/mesh/consul",
            ),
            ("[::1]:8500", false, "http://[::1]:8500"),
            (
                "consul.service.consul",
                false,
                "http://consul.service.consul",
            ),
        ] {
            assert_eq!(
                parse(text, tls).unwrap(),
                Address {
                    base: base.into(),
                    socket: None
                },
                "{text}"
            );
        }
        assert_eq!(
            parse("unix:///run/consul.sock", true).unwrap().socket,
            Some("/run/consul.sock".into())
        );
    }

    #[test]
    fn names_what_is_wrong() {
        for (text, why) in [
            ("", "host"),
            (":8500", "host"),
            ("$(HOST_IP):8500", "host"),
            ("[nope]:1", "host"),
            ("::1:8500", "brackets"),
            ("consul:", "port"),
            ("consul:0", "port"),
            ("consul:+85", "port"),
            ("consul:99999", "port"),
            ("ftp://consul", "must be"),
            ("unix://", "must be"),
            ("consul/a b", "path"),
            ("consul/a#b", "path"),
        ] {
            let error = parse(text, false).unwrap_err();
            assert!(error.message().contains(why), "{text}: {error}");
        }
    }

    #[test]
    fn does_not_quote_credentials() {
        for text in ["http://user:hunter2@consul", "consul:8500?token=hunter2"] {
            assert!(
                !parse(text, false)
                    .unwrap_err()
                    .message()
                    .contains("hunter2")
            );
        }
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn what_it_accepts_goes_to_the_host_that_was_typed(
            text in r"(https?://|unix://)?[a-c0-9:\[\]./@?# %é-]{0,14}",
        ) {
            check_address(text.as_bytes());
        }
    }
}
