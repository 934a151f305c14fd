//! Evaluates a label selector, given as the text that the API server takes.

use std::{collections::BTreeMap, str::Split};

/// Whether `labels` match `selector`. Returns `None` for a form that only the server understands, such as `size>3`.
pub(crate) fn matches(selector: &str, labels: &BTreeMap<String, String>) -> Option<bool> {
    requirements(selector).try_fold(true, |all, requirement| {
        Some(all & requirement?.holds(labels))
    })
}

/// The fewest labels that match `selector`, with the first value that it names for each key.
pub(crate) fn example(selector: &str) -> BTreeMap<String, String> {
    let required = requirements(selector)
        .flatten()
        .filter(|requirement| !requirement.is_negated);
    required
        .map(|requirement| {
            (
                requirement.key.into(),
                requirement
                    .values
                    .and_then(|mut it| it.next())
                    .unwrap_or_default()
                    .trim()
                    .into(),
            )
        })
        .collect()
}

/// One requirement of a selector.
struct Requirement<'a> {
    key: &'a str,
    /// `None` if any value will do.
    values: Option<Split<'a, char>>,
    is_negated: bool,
}

impl<'a> Requirement<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        if let Some(key) = text.strip_prefix('!') {
            return Some(Self {
                key: key.trim(),
                values: None,
                is_negated: true,
            });
        }
        let is_of_key = |it: char| it.is_ascii_alphanumeric() || "-_./".contains(it);
        let (key, rest) = text.split_at(text.find(|it| !is_of_key(it)).unwrap_or(text.len()));
        let rest = rest.trim();
        let Some((operator, values)) = ["notin", "in", "!=", "==", "="]
            .into_iter()
            .find_map(|it| Some((it, rest.strip_prefix(it)?)))
        else {
            return rest.is_empty().then_some(Self {
                key,
                values: None,
                is_negated: false,
            });
        };
        let values = values
            .trim()
            .trim_start_matches('(')
            .trim_end_matches(')')
            .split(',');
        Some(Self {
            key,
            values: Some(values),
            is_negated: matches!(operator, "notin" | "!="),
        })
    }

    fn holds(self, labels: &BTreeMap<String, String>) -> bool {
        let is_among = |value: &String| {
            self.values
                .is_none_or(|mut all| all.any(|it| it.trim() == value))
        };
        labels.get(self.key).is_some_and(is_among) != self.is_negated
    }
}

fn requirements(selector: &str) -> impl Iterator<Item = Option<Requirement<'_>>> {
    let mut depth = 0_usize;
    let requirements = selector.split(move |it| {
        depth = (depth + usize::from(it == '(')).saturating_sub(usize::from(it == ')'));
        it == ',' && depth == 0
    });
    requirements
        .map(str::trim)
        .filter(|it| !it.is_empty())
        .map(Requirement::parse)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operator_is_evaluated_as_the_server_would() {
        let labels = [("shard", "a"), ("x.io/in", "")]
            .map(|(key, value)| (key.into(), value.into()))
            .into();
        for (selector, expected) in [
            ("", Some(true)),
            ("shard=a, x.io/in", Some(true)),
            ("shard == a,!shard", Some(false)),
            ("shard in (b, a),other notin (a)", Some(true)),
            ("shard notin(a,b)", Some(false)),
            ("other!=a,x.io/in=", Some(true)),
            ("other=", Some(false)),
            ("size>3", None),
        ] {
            assert_eq!(matches(selector, &labels), expected, "{selector}");
        }
    }
}
