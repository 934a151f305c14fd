//! Escapes in JSON strings that the API server needs, and that serde does not write.

use std::fmt::Write;

/// Makes JSON mean the same to a YAML parser, which the server uses for an apply. YAML forbids
/// these characters or takes them for line breaks, and so would turn U+0085 into a space.
pub(crate) fn escape_for_yaml(json: String) -> String {
    escape(json, |char| {
        matches!(
            char,
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}'
        )
    })
}

/// Spells strings as Go does. The `test` of a JSON patch compares strings by their spelling.
pub(crate) fn escape_like_go(json: String) -> String {
    escape(json, |char| {
        matches!(char, '<' | '>' | '&' | '\u{2028}' | '\u{2029}')
    })
}

/// JSON has none of the special characters outside its strings.
fn escape(json: String, is_special: fn(char) -> bool) -> String {
    if !json.contains(is_special) {
        return json;
    }
    let mut escaped = String::with_capacity(json.len());
    for char in json.chars() {
        if is_special(char) {
            // Writing to a string cannot fail.
            let _ = write!(escaped, "\\u{:04x}", u32::from(char));
        } else {
            escaped.push(char);
        }
    }
    escaped
}
