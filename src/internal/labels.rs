//! Evaluates a label selector, given as the text that the API server takes.

use std::collections::BTreeMap;

/// It is `None` if the selector has a form that only the server understands, such as `size>3`.
pub(crate) fn matches(selector: &str, labels: &BTreeMap<String, String>) -> Option<bool> {
    let mut depth = 0_usize;
    let terms = selector.split(|it| {
        depth = (depth + usize::from(it == '(')).saturating_sub(usize::from(it == ')'));
        it == ',' && depth == 0
    });
    terms
        .map(str::trim)
        .filter(|it| !it.is_empty())
        .try_fold(true, |all, term| Some(all & holds(term, labels)?))
}

fn holds(term: &str, labels: &BTreeMap<String, String>) -> Option<bool> {
    if let Some(key) = term.strip_prefix('!') {
        return Some(!labels.contains_key(key.trim()));
    }
    let is_of_key = |it: char| it.is_ascii_alphanumeric() || "-_./".contains(it);
    let (key, rest) = term.split_at(term.find(|it| !is_of_key(it)).unwrap_or(term.len()));
    let rest = rest.trim();
    let Some((operator, values)) = ["notin", "in", "!=", "==", "="]
        .into_iter()
        .find_map(|it| Some((it, rest.strip_prefix(it)?)))
    else {
        return rest.is_empty().then(|| labels.contains_key(key));
    };
    let mut values = values
        .trim()
        .trim_start_matches('(')
        .trim_end_matches(')')
        .split(',');
    let is_among = labels
        .get(key)
        .is_some_and(|value| values.any(|it| it.trim() == value));
    Some(is_among != matches!(operator, "notin" | "!="))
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
