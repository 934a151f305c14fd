//! Reads what a server sent as text, and makes it fit to be quoted in a message.

use std::time::Duration;

use http::{HeaderMap, header};
use serde::de::DeserializeOwned;

/// The pause that a response asks for.
pub(crate) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let seconds = headers.get(header::RETRY_AFTER)?.to_str().ok()?;
    seconds.parse().ok().map(Duration::from_secs)
}

/// A server's words, cut short and on one line.
pub(crate) fn excerpt(text: &str, max: usize) -> String {
    let text = text.trim();
    let mut short: String = text
        .chars()
        .take(max)
        .map(|it| if it.is_control() { ' ' } else { it })
        .collect();
    if text.chars().nth(max).is_some() {
        short.push('…');
    }
    short
}

/// As [`decode_failure`], with the path of the field. Tracking the path would slow every decode, so only a
/// decode that has failed is repeated with it.
pub(crate) fn decode_failure_in<T: DeserializeOwned>(
    json: &[u8],
    error: &serde_json::Error,
) -> String {
    let why = decode_failure(error);
    match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(json))
    {
        Err(tracked) if tracked.path().iter().next().is_some() => {
            format!("{}: {why}", tracked.path())
        }
        _ => why,
    }
}

/// Why some JSON did not decode, without the values that serde quotes: they may be secret.
pub(crate) fn decode_failure(error: &serde_json::Error) -> String {
    let text = error.to_string();
    if !error.is_data() || text.starts_with("missing field") {
        return text;
    }
    match text.rsplit_once(", expected ") {
        Some((_, expected)) => format!("expected {expected}"),
        None => format!(
            "a value is not valid at line {} column {}",
            error.line(),
            error.column()
        ),
    }
}
