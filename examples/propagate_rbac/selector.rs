//! Label selectors in their text form, which kube can print but not read. As in HNC, the operators `!=`, `<` and `>` do
//! not parse.

use std::collections::BTreeMap;

/// Whether `labels` match `selector`. The empty selector matches everything. The whole selector
/// must parse, even if an earlier part fails to match.
pub fn matches(selector: &str, labels: &BTreeMap<String, String>) -> Result<bool, String> {
    if selector.trim().is_empty() {
        return Ok(true);
    }
    let mut all_match = true;
    for requirement in requirements(selector) {
        let requirement = requirement.trim();
        match evaluate(requirement, labels) {
            Some(matches) => all_match &= matches,
            None => return Err(format!("{requirement:?} does not parse")),
        }
    }
    Ok(all_match)
}

/// Splits a selector at the commas that are not in a set.
fn requirements(selector: &str) -> impl Iterator<Item = &str> {
    let mut in_set = false;
    selector.split(move |character| {
        match character {
            '(' => in_set = true,
            ')' => in_set = false,
            _ => {}
        }
        character == ',' && !in_set
    })
}

/// Whether one requirement, such as `env in (dev, prod)`, holds. `None` if it does not parse.
fn evaluate(requirement: &str, labels: &BTreeMap<String, String>) -> Option<bool> {
    if let Some(key) = requirement.strip_prefix('!') {
        return Some(!labels.contains_key(parse_key(key.trim())?));
    }
    let key_end = requirement.find(|it: char| it.is_whitespace() || "=!<>".contains(it));
    let (key, rest) = requirement.split_at(key_end.unwrap_or(requirement.len()));
    let label = labels.get(parse_key(key)?).map(String::as_str);
    let rest = rest.trim();
    if rest.is_empty() {
        return Some(label.is_some());
    }

    // `==` is tried before `=`, which it starts with.
    let operators = ["==", "=", "in", "notin"];
    let operator = operators.into_iter().find(|it| rest.starts_with(it))?;
    let operand = rest[operator.len()..].trim();
    match operator {
        "==" | "=" => equals(label, operand),
        "in" => is_in(label, operand),
        _ => Some(!is_in(label, operand)?),
    }
}

fn equals(label: Option<&str>, value: &str) -> Option<bool> {
    if !value.is_empty() && !is_name(value) {
        return None;
    }
    Some(label == Some(value))
}

fn is_in(label: Option<&str>, set: &str) -> Option<bool> {
    let values = set.strip_prefix('(')?.strip_suffix(')')?;
    let mut found = false;
    for value in values.split(',') {
        found |= equals(label, value.trim())?;
    }
    Some(found)
}

fn parse_key(key: &str) -> Option<&str> {
    let is_valid = match key.split_once('/') {
        Some((prefix, name)) => is_domain(prefix) && is_name(name),
        None => is_name(key),
    };
    if is_valid { Some(key) } else { None }
}

fn is_domain(text: &str) -> bool {
    text.split('.').all(is_name) && !text.contains(|it: char| it == '_' || it.is_uppercase())
}

/// Whether `text` can be a label's value, or its key without the prefix.
pub fn is_name(text: &str) -> bool {
    let is_alphanumeric = |it: char| it.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text
            .chars()
            .all(|it| is_alphanumeric(it) || "-_.".contains(it))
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
            "env in (dev, prod),a.io/depth=2",
            "x notin (a)",
        ] {
            assert_eq!(check(yes), Ok(true), "{yes}");
        }
        for no in ["x", "!env", "env=", "env notin (a,prod)", "env,x"] {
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
            "env!=prod",
            "a.io/depth>1",
            "a.io/depth<3",
            "é",
            "env inn (a)",
        ] {
            assert!(check(bad).is_err(), "{bad}");
        }
    }
}
