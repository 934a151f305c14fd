//! An agent's address, as people type it.

use std::{net::Ipv6Addr, path::PathBuf};

use http::uri::{Authority, PathAndQuery};

use crate::{Error, Result};

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Address {
    /// The scheme, the host and any path prefix, with no trailing slash.
    pub base: String,
    pub socket: Option<PathBuf>,
}

impl Address {
    /// `tls` gives the scheme of an address that has none.
    pub(crate) fn parse(text: &str, tls: bool) -> Result<Self> {
        let text = text.trim();
        let (scheme, rest) = text
            .split_once("://")
            .unwrap_or((if tls { "https" } else { "http" }, text));
        let scheme = scheme.to_ascii_lowercase();
        if scheme == "unix" && !rest.is_empty() {
            return Ok(Self {
                base: "http://localhost".into(),
                socket: Some(rest.into()),
            });
        }
        // These two may hold a password or a token, so the message does not quote the address.
        if text.contains(['@', '?']) {
            return Err(Error::invalid(
                "invalid Consul address: it may hold no credentials and no query",
            ));
        }
        let invalid = |why: &str| Error::invalid(format!("invalid Consul address {text:?}: {why}"));
        if scheme != "http" && scheme != "https" {
            return Err(invalid(
                "it must be host:port, an http:// or https:// URL, or unix://path",
            ));
        }
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        check_authority(authority).map_err(invalid)?;
        let path = path.trim_end_matches('/');
        if !path.is_empty()
            && (!path.is_ascii()
                || path
                    .parse::<PathAndQuery>()
                    .ok()
                    .is_none_or(|it| it.path() != path))
        {
            return Err(invalid("its path is not valid in a URL"));
        }
        Ok(Self {
            base: format!("{scheme}://{authority}{path}"),
            socket: None,
        })
    }
}

fn check_authority(authority: &str) -> Result<(), &'static str> {
    let (host_is_valid, port) = match authority
        .strip_prefix('[')
        .and_then(|rest| rest.split_once(']'))
    {
        Some((host, port)) => (host.parse::<Ipv6Addr>().is_ok(), port),
        None if authority.matches(':').count() > 1 => {
            return Err("an IPv6 address needs brackets, as in [::1]:8500");
        }
        None => {
            let (host, port) = authority.split_at(authority.find(':').unwrap_or(authority.len()));
            (
                !host.is_empty()
                    && host
                        .bytes()
                        .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)),
                port,
            )
        }
    };
    let is_port = |digits: &str| {
        digits.bytes().all(|byte| byte.is_ascii_digit())
            && digits.parse::<u16>().is_ok_and(|port| port > 0)
    };
    if !host_is_valid || authority.parse::<Authority>().is_err() {
        Err("its host is missing or not valid")
    } else if !port.is_empty() && !port.strip_prefix(':').is_some_and(is_port) {
        Err("its port is not a number from 1 to 65535")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::internal::properties::{check_address, seeded};

    #[test]
    fn reads_what_people_type() {
        for (text, tls, base) in [
            ("127.0.0.1:8500", false, "http://127.0.0.1:8500"),
            ("consul:8501", true, "https://consul:8501"),
            (" HTTP://consul:8500/\n", true, "http://consul:8500"),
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
                Address::parse(text, tls).unwrap(),
                Address {
                    base: base.into(),
                    socket: None
                },
                "{text}"
            );
        }
        assert_eq!(
            Address::parse("unix:///run/consul.sock", true)
                .unwrap()
                .socket,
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
            let error = Address::parse(text, false).unwrap_err();
            assert!(error.message().contains(why), "{text}: {error}");
        }
    }

    #[test]
    fn does_not_quote_credentials() {
        for text in ["http://user:hunter2@consul", "consul:8500?token=hunter2"] {
            assert!(
                !Address::parse(text, false)
                    .unwrap_err()
                    .message()
                    .contains("hunter2")
            );
        }
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn what_it_accepts_goes_to_the_host_that_was_typed(text in r"(https?://|unix://)?[a-c0-9:\[\]./@?# %é-]{0,14}") {
            check_address(text.as_bytes());
        }
    }
}
