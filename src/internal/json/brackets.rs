//! Skips an array without parsing it.

/// The length of the array that `json` starts with; `None` if it is cut off.
///
/// `managedFields` is nine tenths of an object's metadata. It has thousands of tiny tokens, and almost no square
/// brackets. So this jumps from bracket to bracket, and checks only whether each bracket is inside a string.
pub(super) fn array_length(json: &[u8]) -> Option<usize> {
    let mut depth = 0;
    let mut in_string = false;
    let mut previous = 0;
    for at in memchr::memchr2_iter(b'[', b']', json) {
        in_string ^= has_odd_quotes(&json[previous..at]);
        previous = at;
        if !in_string {
            depth += if json[at] == b'[' { 1 } else { -1 };
            if depth == 0 {
                return Some(at + 1);
            }
        }
    }
    None
}

/// Whether an odd number of quotes in `text`, which starts with a bracket, are not escaped.
fn has_odd_quotes(text: &[u8]) -> bool {
    // With no branch in it, this loop is vectorized.
    let mut odd = 0;
    let mut doubled = 0;
    for (before, byte) in text.iter().zip(text.get(1..).unwrap_or_default()) {
        odd ^= u8::from(*before != b'\\') & u8::from(*byte == b'"');
        doubled |= u8::from(*before == b'\\') & u8::from(*byte == b'\\');
    }
    if doubled == 0 {
        return odd == 1;
    }
    // A backslash may itself be escaped, so the byte before a quote does not tell.
    let mut is_odd = false;
    let mut is_escaped = false;
    for byte in text {
        is_odd ^= !is_escaped && *byte == b'"';
        is_escaped = !is_escaped && *byte == b'\\';
    }
    is_odd
}
