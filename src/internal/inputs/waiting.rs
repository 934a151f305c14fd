//! The removals that an input has held up, with the live versions of their inputs at that time.

use std::{collections::HashMap, sync::LazyLock, time::Duration};

use kube_client::core::ObjectMeta;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Input, InputId};
use crate::{internal::barrier::Stamp, scope::Comparison};

/// A removal waits this long for a moment at which its one changing input stands still.
const WAIT_FOR_ONE: Duration = Duration::from_secs(2);
/// Several changing inputs may never have been as they were read at the same instant, so a removal
/// waits longer for them.
const WAIT_FOR_SEVERAL: Duration = Duration::from_secs(5);
/// A live read that is older than this justifies nothing, and the wait begins again.
const LIFETIME: Duration = Duration::from_secs(15);

/// The entries are by UID. They are not kept in the pieces, since a piece may be made anew in each
/// reconcile.
static WAITING: LazyLock<Mutex<HashMap<String, Waiting>>> = LazyLock::new(Mutex::default);

struct Waiting {
    /// The version of the object that was observed before the live reads.
    version: String,
    /// When the removal was first held up.
    since: Instant,
    /// When the first of `inputs` was read.
    read_at: Instant,
    inputs: HashMap<InputId, FirstRead>,
}

/// The first live read of one input.
struct FirstRead {
    /// `None` if the input was not among the first ones.
    digest: Option<u64>,
    versions: Vec<(Option<String>, Stamp)>,
}

/// Makes the wait of `object` that of its next `version`.
pub(super) fn move_on(object: &ObjectMeta, version: &str) {
    let mut all = WAITING.lock();
    let waiting = object.uid.as_ref().and_then(|uid| all.get_mut(uid));
    if let Some(waiting) =
        waiting.filter(|it| Some(&it.version) == object.resource_version.as_ref())
    {
        waiting.version = version.into();
    }
}

/// Whether `object` may go although some of `inputs` have changed. If not, its wait goes on or begins.
pub(super) fn has_waited_enough(object: &ObjectMeta, inputs: &[(Input, Comparison)]) -> bool {
    let Some((uid, version)) = object.uid.as_ref().zip(object.resource_version.as_ref()) else {
        return false;
    };
    let mut all = WAITING.lock();
    if all.len() == all.capacity() {
        all.retain(|_, waiting| waiting.read_at.elapsed() < LIFETIME);
    }
    let earlier = all.remove(uid).filter(|it| it.read_at.elapsed() < LIFETIME);
    let since = earlier.as_ref().map_or_else(Instant::now, |it| it.since);
    // Whoever has changed the object may have seen newer inputs, so the earlier live reads prove nothing.
    let earlier = earlier.filter(|it| it.version == *version);
    let is_first = earlier.is_none();
    let mut waiting = earlier.unwrap_or_else(|| Waiting {
        version: version.clone(),
        since,
        read_at: Instant::now(),
        inputs: HashMap::new(),
    });
    let mut changing = 0;
    let mut has_caught_up = true;
    for (input, live) in inputs {
        let first = waiting.inputs.entry(input.id()).or_insert(FirstRead {
            digest: is_first.then_some(live.digest),
            versions: Vec::new(),
        });
        changing += usize::from(live.changed.is_some() || first.digest != Some(live.digest));
        has_caught_up &= live.changed.is_none() || input.had_reached(&first.versions);
        // A GET that finds no object gives no version, so a later read may be the first to give one.
        if first.versions.is_empty() {
            first.versions.clone_from(&live.versions);
        }
    }
    let wait = if changing > 1 {
        WAIT_FOR_SEVERAL
    } else {
        WAIT_FOR_ONE
    };
    let has_waited = waiting.since.elapsed() >= wait;
    all.insert(uid.clone(), waiting);
    has_caught_up && has_waited
}
