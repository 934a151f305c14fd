//! Tells a real UID from other text that a login has put in its place.

use crate::pods::PodRef;

/// Adds `uid` to `pod` only if it is a UUID. Other text, such as an unexpanded `$(POD_UID)` or a
/// static pod's hash, would make a running pod look replaced. Without a UID, the token is matched
/// by the pod's name.
pub(crate) fn with_uid_if_uuid(pod: PodRef, uid: &str) -> PodRef {
    if is_uuid(uid) {
        pod.with_uid(uid.to_ascii_lowercase())
    } else {
        pod
    }
}

pub(crate) fn is_uuid(text: &str) -> bool {
    let fits = |(at, byte): (usize, u8)| {
        if matches!(at, 8 | 13 | 18 | 23) {
            byte == b'-'
        } else {
            byte.is_ascii_hexdigit()
        }
    };
    text.len() == 36 && text.bytes().enumerate().all(fits)
}
