//! An object as a flat set of paths and values, which is easy to mask and to print as a diff.

use std::collections::BTreeSet;

use serde_json::Value;

/// Each path, such as `spec.containers[0].image`, with its value as JSON.
pub(in crate::testing::explorer) type Fields = BTreeSet<(String, String)>;

/// These say which object or which version it is, and nothing of what is in it.
const BOOKKEEPING: [&str; 11] = [
    "apiVersion",
    "kind",
    "metadata.creationTimestamp",
    "metadata.deletionGracePeriodSeconds",
    "metadata.generateName",
    "metadata.generation",
    "metadata.managedFields",
    "metadata.name",
    "metadata.namespace",
    "metadata.resourceVersion",
    "metadata.uid",
];

/// The cluster's controllers fill in the paths that begin like these. Their values tell where and in
/// which order things happened, and not what the operator asked for.
const SET_BY_THE_CLUSTER: [&str; 8] = [
    "metadata.annotations.deployment.kubernetes.io/",
    "metadata.annotations.deprecated.daemonset.template.generation",
    "metadata.annotations.pv.kubernetes.io/",
    "metadata.annotations.volume.beta.kubernetes.io/storage-provisioner",
    "metadata.annotations.volume.kubernetes.io/",
    "spec.nodeName",
    "spec.volumeName",
    "status.collisionCount",
];

/// Flattens an object. `rewrite` is applied to each key and each string.
pub(in crate::testing::explorer) fn of(object: &Value, rewrite: &dyn Fn(&str) -> String) -> Fields {
    let mut walk = Walk {
        generation: &object["metadata"]["generation"],
        rewrite,
        fields: Fields::new(),
    };
    walk.visit("", object);
    walk.fields
}

/// Whether `path` is `parent`, or lies below it.
pub(super) fn is_within(path: &str, parent: &str) -> bool {
    let rest = path.strip_prefix(parent);
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

/// Replaces a time or a UID. Two clean runs would show most of them to vary, but not one that only
/// a fault brings about.
pub(super) fn mask_by_shape(text: &str) -> Option<&'static str> {
    let begins_like = |shape: &str| {
        let fits = |(wanted, found): (u8, u8)| match wanted {
            b'0' => found.is_ascii_digit(),
            b'x' => found.is_ascii_hexdigit(),
            _ => found == wanted,
        };
        text.len() >= shape.len() && shape.bytes().zip(text.bytes()).all(fits)
    };
    const UID: &str = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
    if begins_like("0000-00-00T00:00:00") && !text.contains(char::is_whitespace) {
        Some("<time>")
    } else if begins_like(UID) && text.len() == UID.len() {
        Some("<uid>")
    } else {
        None
    }
}

struct Walk<'a> {
    generation: &'a Value,
    rewrite: &'a dyn Fn(&str) -> String,
    fields: Fields,
}

impl Walk<'_> {
    fn visit(&mut self, path: &str, value: &Value) {
        if BOOKKEEPING.contains(&path) || SET_BY_THE_CLUSTER.iter().any(|it| path.starts_with(it)) {
            return;
        }
        match value {
            Value::Null => {}
            Value::Object(entries) => {
                let dot = if path.is_empty() { "" } else { "." };
                for (key, value) in entries {
                    self.visit(&format!("{path}{dot}{}", (self.rewrite)(key)), value);
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.visit(&item_path(path, index, item), item);
                }
            }
            Value::String(text) => self.add(path, Value::from((self.rewrite)(text)).to_string()),
            // How many generations an object has had depends on which changes came as one.
            _ if path.ends_with(".observedGeneration") && value == self.generation => {
                self.add(path, "<the current one>".to_owned());
            }
            _ => self.add(path, value.to_string()),
        }
    }

    fn add(&mut self, path: &str, value: String) {
        self.fields.insert((path.to_owned(), value));
    }
}

/// The order of conditions and of finalizers is only that in which they came, so it is left out.
fn item_path(path: &str, index: usize, item: &Value) -> String {
    match item["type"].as_str() {
        Some(kind) if path.ends_with(".conditions") => format!("{path}[{kind}]"),
        _ if path == "metadata.finalizers" => format!("{path}[]"),
        _ => format!("{path}[{index}]"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_depends_only_on_the_order_of_events_is_left_out() {
        let object = |generation: u8, first: &str, second: &str| {
            let object = json!({
                "metadata": {"generation": generation, "finalizers": [first, second]},
                "status": {
                    "observedGeneration": generation,
                    "conditions": [{"type": first}, {"type": second}],
                },
            });
            of(&object, &str::to_owned)
        };
        assert_eq!(object(2, "a", "b"), object(3, "b", "a"));
        assert_ne!(object(2, "a", "b"), object(2, "a", "c"));
    }

    #[test]
    fn a_path_is_not_within_another_that_only_begins_like_it() {
        assert!(is_within("status.tries[0]", "status.tries"));
        assert!(!is_within("status.triesLeft", "status.tries"));
    }
}
