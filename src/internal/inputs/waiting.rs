//! The removals that a changed input has held up, with the live versions of their inputs at that time.

use std::{collections::HashMap, sync::LazyLock, time::Duration};

use kube_client::core::ObjectMeta;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{DecisionInput, InputId};
use crate::{internal::barrier::Stamp, scope::LiveComparison};

/// A removal waits this long for one busy input to come to rest. After that, the removal goes ahead as soon as a
/// reconcile's caches are no older than the first live read.
const WAIT_FOR_ONE: Duration = Duration::from_secs(2);
/// If several inputs keep changing, the versions that a reconcile read may never have existed together. So a
/// removal waits longer.
const WAIT_FOR_SEVERAL: Duration = Duration::from_secs(5);
/// A live read that is older than this justifies nothing, and the wait begins again.
const LIFETIME: Duration = Duration::from_secs(15);

/// The waiting removals, by the UID of the object. They are kept here because a `Writer` or a reconciler may be
/// created anew in each reconcile.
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
    /// `None` if the reconcile that began the wait did not have this input.
    digest: Option<u64>,
    versions: Vec<(Option<String>, Stamp)>,
}

/// Carries the wait of `object` over to its next `version`.
pub(super) fn move_on(object: &ObjectMeta, version: &str) {
    let mut all = WAITING.lock();
    let waiting = object.uid.as_ref().and_then(|uid| all.get_mut(uid));
    if let Some(waiting) =
        waiting.filter(|it| Some(&it.version) == object.resource_version.as_ref())
    {
        waiting.version = version.into();
    }
}

/// Whether `object` may be removed although some of `inputs` have changed. If not, its wait begins or continues.
pub(super) fn has_waited_enough(
    object: &ObjectMeta,
    inputs: &[(DecisionInput, LiveComparison)],
) -> bool {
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
