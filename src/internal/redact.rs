//! Removes the objects and the Secret values that the API server quotes when it rejects a write.
//!
//! The server's error can quote much more than was sent. For example, the answer to a patch that
//! does not decode holds the whole patched object, including the values that were already stored.

use bytes::Bytes;
use kube_client::core::{Status, response::StatusCause};

/// The phrases that the server follows with a value.
const BEFORE_A_VALUE: [&str; 4] = [
    "Invalid value: ",
    "Unsupported value: ",
    "Duplicate value: ",
    "Not found: ",
];
/// How Go begins to print a map or a struct.
const GO_STRUCTURES: [&str; 2] = ["map[", "&{"];
/// In a denial, the name of the webhook or policy comes before these words. The webhook or policy
/// chooses all the text after them.
const DENIALS: [&str; 2] = ["denied the request", "denied request"];
/// The standard reasons, which are kept in a denial. Any other reason is dropped, since a webhook
/// may give any text as its reason.
const DENIAL_REASONS: [&str; 5] = [
    "BadRequest",
    "Conflict",
    "Forbidden",
    "Invalid",
    "Unauthorized",
];
const OMITTED: &str = "(omitted)";
const WITHHELD: &str =
    "the rest of the server's message is withheld, because it may quote the Secret";
/// A longer string may be a whole file.
const LONGEST_VALUE: usize = 200;

/// Parses a `Status`. All its fields are optional, so without the check of `kind` any JSON object
/// would parse.
pub(crate) fn parse_status(body: &[u8]) -> Option<Status> {
    let value: serde_json::Value = serde_json::from_slice(body).ok()?;
    if value.get("kind")? != "Status" {
        return None;
    }
    serde_json::from_value(value).ok()
}

/// Redacts the body of an error response. A body that is not a `Status` may be a proxy's page that
/// quotes the request.
pub(crate) fn response(body: Bytes, is_secret: bool) -> Bytes {
    let Some(mut rejection) = parse_status(&body) else {
        let is_plain = body.trim_ascii() == b"404 page not found";
        return if is_secret && !is_plain {
            WITHHELD.into()
        } else {
            body
        };
    };
    status(&mut rejection, is_secret);
    let mut json = serde_json::to_value(rejection).unwrap_or_default();
    json["kind"] = "Status".into();
    json["apiVersion"] = "v1".into();
    json.to_string().into()
}

/// Redacts the message and the causes of the answer to a write.
pub(crate) fn status(status: &mut Status, is_secret: bool) {
    if is_secret && DENIALS.iter().any(|it| status.message.contains(it)) {
        status.details = None;
        if !DENIAL_REASONS.contains(&status.reason.as_str()) {
            status.reason.clear();
        }
    }
    let causes = status.details.iter_mut().flat_map(|it| &mut it.causes);
    if !is_secret {
        causes.for_each(|cause| cause.message = text(&cause.message));
        status.message = text(&status.message);
        return;
    }
    let mut fields = Vec::new();
    for cause in causes {
        cause.message = secret_cause(cause);
        if !cause.field.is_empty() {
            fields.push(format!("{}: {}", cause.field, cause.message));
        }
    }
    status.message = secret_message(status, &fields);
}

/// Keeps the numbers and the short strings that `message` quotes, and drops the structures.
pub(crate) fn text(message: &str) -> String {
    // When the server rejects an update of a pod or a PersistentVolumeClaim, the message continues
    // with a diff of the whole spec.
    let mut rest = match message.split_once('\n') {
        Some((first, more)) if is_diff(more) => first,
        _ => message,
    };
    let mut cleared = String::new();
    while let Some(start) = BEFORE_A_VALUE
        .iter()
        .filter_map(|it| Some(rest.find(it)? + it.len()))
        .min()
    {
        let (before, from_value) = rest.split_at(start);
        let (value, after) = from_value.split_at(value_length(from_value));
        let is_structure = value.len() > LONGEST_VALUE || value.contains(['{', '[']);
        cleared.extend([before, if is_structure { OMITTED } else { value }]);
        rest = after;
    }
    without_go_structures(&(cleared + rest))
}

/// Whether `text` is a diff. A webhook's list of findings also has lines that start with a minus
/// sign, but with no tab after the sign.
fn is_diff(text: &str) -> bool {
    text.starts_with("@@")
        || text.starts_with("--- ")
        || text
            .lines()
            .any(|line| line.starts_with(['-', '+']) && line.chars().take(3).any(|it| it == '\t'))
}

fn without_go_structures(mut rest: &str) -> String {
    let mut cleared = String::new();
    while let Some(start) = GO_STRUCTURES.iter().filter_map(|it| rest.find(it)).min() {
        let (before, structure) = rest.split_at(start);
        // Go prints strings without quotes, so only the last bracket is sure to be outside them.
        let (replacement, length) = match structure.rfind([']', '}']) {
            _ if structure.starts_with("map[string]") => ("map[", "map[".len()),
            end => (OMITTED, end.map_or(structure.len(), |at| at + 1)),
        };
        cleared.extend([before, replacement]);
        rest = &structure[length..];
    }
    cleared + rest
}

/// The length of the Go or JSON value at the start of `text`. A truncated value extends to the end
/// of `text`.
fn value_length(text: &str) -> usize {
    let mut depth = 0_usize;
    let mut is_in_string = false;
    let mut is_escaped = false;
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = is_in_string,
            b'"' => is_in_string = !is_in_string,
            _ if is_in_string => {}
            b'{' | b'[' | b'(' => depth += 1,
            b'}' | b']' | b')' if depth > 0 => depth -= 1,
            b':' | b',' | b']' if depth == 0 => return at,
            _ => {}
        }
    }
    text.len()
}

/// Only wording that is known to be the server's own, and to quote nothing, is kept for a Secret.
fn secret_message(status: &Status, fields: &[String]) -> String {
    const HARMLESS_BEGINNINGS: [&str; 9] = [
        "secrets ",
        "namespaces ",
        "Operation cannot be fulfilled on ",
        "the server ",
        "Request entity too large",
        "Too many requests",
        "Timeout: ",
        "Unauthorized",
        "etcdserver: ",
    ];
    let message = status.message.as_str();
    for denial in DENIALS {
        if let Some((who, _)) = message
            .split_once(denial)
            .filter(|(who, _)| !who.contains(['{', '[']))
        {
            return format!("{who}{denial}: {WITHHELD}");
        }
    }
    if !fields.is_empty() {
        return format!("the Secret is invalid: {}", fields.join(", "));
    }
    if message.starts_with(MALFORMED_APPLY) {
        return format!("{MALFORMED_APPLY}: {WITHHELD}");
    }
    if HARMLESS_BEGINNINGS.iter().any(|it| message.starts_with(it)) {
        return message.to_owned();
    }
    format!("{}: {WITHHELD}", status.reason)
}

/// How the server begins its answer to an apply that does not fit the kind's schema.
pub(crate) const MALFORMED_APPLY: &str = "failed to create typed patch object";

fn secret_cause(cause: &StatusCause) -> String {
    let message = cause.message.as_str();
    let has_no_value = ["Required value", "Too long"]
        .iter()
        .any(|it| message.starts_with(it));
    if message.contains("field is immutable") && cause.field != "patch" {
        "field is immutable".into()
    } else if has_no_value {
        message.into()
    } else {
        format!("Invalid value: {OMITTED}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_structure_is_omitted_and_a_short_value_stays() {
        for (message, expected) in [
            (r#"replicas: Invalid value: -1: must be positive"#, None),
            ("cannot unmarshal into map[string]string", None),
            ("denied:\n- no limits\n- no probes", None),
            (
                "map: map[env:[map[value:s3]cret]]] lacks a key: name",
                Some("map: (omitted) lacks a key: name"),
            ),
            (
                "spec is immutable\n  core.Spec{\n- \tName: s3cret",
                Some("spec is immutable"),
            ),
            (
                r#"[a: Invalid value: "x:y": bad, b: Duplicate value: "p"]"#,
                None,
            ),
            (
                r#"patch: Invalid value: "{\"data\":{\"k\":\"s3cret\"}}": cannot unmarshal"#,
                Some("patch: Invalid value: (omitted): cannot unmarshal"),
            ),
            (
                r#"[a: Invalid value: v1.Selector{M:map[string]string{"k":"}"}}: immutable, b: Invalid value: {"k":[1]}: no]"#,
                Some("[a: Invalid value: (omitted): immutable, b: Invalid value: (omitted): no]"),
            ),
            (
                r#"a: Invalid value: {"k": "cut off"#,
                Some("a: Invalid value: (omitted)"),
            ),
        ] {
            assert_eq!(text(message), expected.unwrap_or(message));
        }
    }
}
