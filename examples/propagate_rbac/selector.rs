//! Label selectors in their text form, which kube can print but not read.

use std::collections::BTreeMap;

/// The empty selector matches everything. All of it must parse, even if a part already fails to match.
pub fn matches(selector: &str, labels: &BTreeMap<String, String>) -> Result<bool, String> {
    if selector.trim().is_empty() {
        return Ok(true);
    }
    let mut in_set = false;
    let mut terms = selector.split(move |it| {
        in_set = (in_set || it == '(') && it != ')';
        it == ',' && !in_set
    });
    terms.try_fold(true, |all, text| {
        Ok(
            term(text.trim(), labels).ok_or_else(|| format!("{:?} does not parse", text.trim()))?
                && all,
        )
    })
}

fn term(text: &str, labels: &BTreeMap<String, String>) -> Option<bool> {
    if let Some(key) = text.strip_prefix('!') {
        return Some(!labels.contains_key(checked_key(key.trim())?));
    }
    let (key, rest) = text.split_at(
        text.find(|it: char| it.is_whitespace() || "=!<>".contains(it))
            .unwrap_or(text.len()),
    );
    let (label, rest) = (labels.get(checked_key(key)?), rest.trim());
    let is = |value: &str| {
        Some(value.trim())
            .filter(|it| it.is_empty() || is_name(it))
            .map(|it| label.is_some_and(|label| label == it))
    };
    let is_in = |set: &str| {
        set.trim()
            .strip_prefix('(')?
            .strip_suffix(')')?
            .split(',')
            .try_fold(false, |any, value| Some(is(value)? || any))
    };
    let number = label.and_then(|it| it.parse::<i64>().ok());
    let order = |bound: &str| {
        bound
            .trim()
            .parse::<i64>()
            .ok()
            .map(|bound| number.map(|number| number.cmp(&bound)))
    };

    let operator = ["==", "!=", "=", "<", ">", "in", "notin"]
        .into_iter()
        .find(|it| rest.starts_with(it));
    match operator.map(|it| (it, &rest[it.len()..])) {
        None => rest.is_empty().then_some(label.is_some()),
        Some(("==" | "=", value)) => is(value),
        Some(("!=", value)) => is(value).map(|it| !it),
        Some(("<", bound)) => order(bound).map(|it| it == Some(std::cmp::Ordering::Less)),
        Some((">", bound)) => order(bound).map(|it| it == Some(std::cmp::Ordering::Greater)),
        Some((operator, set)) => is_in(set).map(|it| it == (operator == "in")),
    }
}

fn checked_key(key: &str) -> Option<&str> {
    let valid = match key.split_once('/') {
        Some((prefix, name)) => {
            let is_domain = prefix.split('.').all(is_name)
                && !prefix.contains(|it: char| it == '_' || it.is_uppercase());
            is_domain && is_name(name)
        }
        None => is_name(key),
    };
    valid.then_some(key)
}

pub fn is_name(text: &str) -> bool {
    let plain = |it: char| it.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|it| plain(it) || "-_.".contains(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(selector: &str) -> Result<bool, String> {
        matches(
            selector,
            &[("a.io/depth", "2"), ("env", "prod")]
                .map(|(key, value)| (key.into(), value.into()))
                .into(),
        )
    }

    #[test]
    fn reads_every_form() {
        for yes in [
            "",
            "env",
            "!x",
            "env=prod",
            "env == prod",
            "x!=y",
            "env in (dev, prod),a.io/depth>1",
            "x notin (a)",
            "a.io/depth<3",
        ] {
            assert_eq!(check(yes), Ok(true), "{yes}");
        }
        for no in [
            "x",
            "!env",
            "env=",
            "env!=prod",
            "env notin (a,prod)",
            "env,x",
            "a.io/depth>2",
            "env<9",
            "x<9",
        ] {
            assert_eq!(check(no), Ok(false), "{no}");
        }
    }

    #[test]
    fn refuses_the_rest_even_after_a_mismatch() {
        for bad in [
            "x,=",
            "env===prod",
            "env in prod",
            "env in (prod",
            "env prod",
            "env,",
            "!",
            "a/b/c",
            "Example.com/env=prod",
            "env=pr od",
            "env>x",
            "é",
            "env inn (a)",
        ] {
            assert!(check(bad).is_err(), "{bad}");
        }
    }
}
