//! What the reconcilers share about the labels and JSON annotations that they store in clusters.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// What every label and annotation of ours starts with.
pub(crate) const PREFIX: &str = "kube-steady/";

/// The label that names the operator whose `Children` made an object.
pub(crate) const CHILDREN_LABEL: &str = "kube-steady/children";

/// A user's annotation. Unless its value is `false`, we never delete the object.
pub(crate) const KEEP_ANNOTATION: &str = "kube-steady/keep";

/// The reason why an object may not be deleted, or `None` if it may be deleted. `keep` is the value of its
/// [`KEEP_ANNOTATION`], and `may_prune` is the setting for its kind.
pub(crate) fn protection(keep: Option<&str>, may_prune: bool) -> Option<String> {
    if keep.is_some_and(|value| value != "false") {
        return Some(format!("it has the annotation {KEEP_ANNOTATION}"));
    }
    (!may_prune).then(|| "pruning is off for its kind".into())
}

/// The `format` field of an annotation. Only 1 deserializes, so that this release never acts on an annotation in a
/// later format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub(crate) struct Format;

impl TryFrom<u32> for Format {
    type Error = String;

    fn try_from(number: u32) -> Result<Self, String> {
        if number == 1 {
            Ok(Self)
        } else {
            Err(format!(
                "it has format {number}, and this release reads format 1"
            ))
        }
    }
}

impl From<Format> for u32 {
    fn from(_: Format) -> Self {
        1
    }
}

pub(crate) fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    // serde would also read a struct from an array.
    if !text.trim_start().starts_with('{') {
        return Err("it is not a JSON object".into());
    }
    serde_json::from_str(text)
        .map_err(|error| crate::internal::text::excerpt(&error.to_string(), 200))
}

/// Serializes an annotation. Our annotations are plain structs with string keys, so this cannot fail.
pub(crate) fn print(annotation: &impl Serialize) -> String {
    serde_json::to_string(annotation).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use crate::internal::properties::{check_annotations, seeded};

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn no_mark_is_taken_for_more_than_it_says(
            format in r#"("format":(1|1|1|2|"1"|1\.0|null),)?"#,
            keys in r#"("keys":(\[\]|\["a","b"\]|\["a",1\]|null),)?"#,
            unused in r#"("unused":\{"a":"(2026|-009999|9999)-(01|13)-02T03:04:(05|60)(\.6)?(Z|\+01:00|)"\},)?"#,
            origin in r#""origin":"(org|org|a/b|\.\.|)","copy":"a/b""#,
            cut in prop::option::weighted(0.1, 0usize..40),
        ) {
            let text = format!("{{{format}{keys}{unused}{origin}}}");
            check_annotations(&text.as_bytes()[..cut.unwrap_or(usize::MAX).min(text.len())]);
        }
    }

    #[test]
    fn an_array_is_no_mark() {
        assert!(
            crate::projection::annotation::ProjectionAnnotation::parse(r#"[1, ["a"]]"#).is_err()
        );
    }
}
