//! Reads the server's validation errors to find the fields that conflict with the desired object. For example, a
//! defaulted `rollingUpdate` conflicts with the strategy `Recreate`. Only fields that we do not manage are suspects.

use super::merge::{Merged, Path};
use crate::error::Cause;

/// How the server, and the usual CEL rules, say that two fields exclude each other.
const EXCLUSIVE: [&str; 9] = [
    "may not be specified when",
    "more than 1",
    "more than one",
    "only one",
    "exactly one",
    "at most one",
    "mutually exclusive",
    "cannot set both",
    "must not be set when",
];
/// How the server says that two items of a list cannot both be there.
const AMONG_ITEMS: [&str; 2] = ["Duplicate value", "must be unique"];

/// The positions of the [foreign](Merged::foreign) values that `cause` is about.
pub(super) fn suspects(merged: &Merged, cause: &Cause) -> Vec<usize> {
    let named = resolve(merged, &cause.field);
    let says = |phrases: &[&str]| phrases.iter().any(|it| cause.message.contains(it));
    let is_within =
        |path: &Path, outer: &[String]| path.len() == outer.len() + 1 && path.starts_with(outer);
    let holder = &named[..named.len().saturating_sub(1)];
    // A Service's ports need names only once there are several.
    let is_among_items =
        says(&AMONG_ITEMS) || (cause.field.starts_with("spec.ports[") && says(&["Required value"]));
    let list = named
        .iter()
        .rposition(|step| step.parse::<usize>().is_ok())
        .map(|at| &named[..at]);

    let innermost = merged
        .foreign
        .iter()
        .filter(|path| named.starts_with(path))
        .max_by_key(|path| path.len());
    let is_suspect = |path: &Path| {
        innermost == Some(path)
            || (says(&EXCLUSIVE) && (is_within(path, &named) || is_within(path, holder)))
            || (is_among_items && list.is_some_and(|list| is_within(path, list)))
    };
    let may_go = |path: &Path| !matches!(&*path[0], "metadata" | "status") && path[..] != ["spec"];
    let foreign = merged.foreign.iter().enumerate();
    foreign
        .filter(|(_, path)| may_go(path) && is_suspect(path))
        .map(|(at, _)| at)
        .collect()
}

/// Formats `path` for a report, such as `spec.ports[1].name`.
pub(super) fn describe(path: &Path) -> String {
    let steps = path.iter().map(|step| {
        if step.parse::<usize>().is_ok() {
            format!("[{step}]")
        } else {
            format!(".{step}")
        }
    });
    steps.collect::<String>().trim_start_matches('.').to_owned()
}

/// The path for a field as the server writes it, such as `spec.ports[1].name` or `data[a.b]`.
fn resolve(merged: &Merged, mut field: &str) -> Path {
    let mut path = Vec::new();
    let mut value = &merged.json;
    while !field.is_empty() {
        field = field.trim_start_matches('.');
        let (step, rest) = match field.strip_prefix('[') {
            Some(inside) => inside.split_once(']').unwrap_or((inside, "")),
            None => {
                // The key of a custom resource's map is written without brackets, though it may have dots.
                let keys = value.as_object().into_iter().flat_map(|it| it.keys());
                let is_next = |key: &&String| {
                    field
                        .strip_prefix(key.as_str())
                        .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
                };
                let length = keys
                    .filter(is_next)
                    .map(String::len)
                    .max()
                    .filter(|length| *length > 0);
                field.split_at(length.or(field.find(['.', '['])).unwrap_or(field.len()))
            }
        };
        value = step
            .parse::<usize>()
            .ok()
            .and_then(|at| value.get(at))
            .unwrap_or(&value[step]);
        path.push(step.to_owned());
        field = rest;
    }
    path
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_suspect_is_named_by_the_cause_or_excluded_by_what_is_named() {
        let foreign = [
            "spec/env/0/value",
            "spec/env/1",
            "spec/max",
            "metadata/labels",
        ];
        let merged = Merged {
            json: json!({"spec": {"env": [{}, {}]}}),
            foreign: foreign
                .map(|it| it.split('/').map(String::from).collect())
                .into(),
        };
        for (field, message, expected) in [
            ("spec.env[1].name", "Not found", &[1][..]),
            (
                "spec.env[0].valueFrom",
                "may not be specified when `value` is not empty",
                &[0],
            ),
            ("spec.env[0].name", "Duplicate value", &[1]),
            ("spec", "min must not exceed max", &[]),
            ("metadata.labels", "Too long", &[]),
            ("", "Too long", &[]),
        ] {
            assert_eq!(
                suspects(
                    &merged,
                    &Cause {
                        field: field.into(),
                        message: message.into()
                    }
                ),
                expected,
                "{field}"
            );
        }
    }
}
