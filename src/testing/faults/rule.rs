//! A fault in force, and the requests that it applies to.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Fault, Faults, Request};

type Matcher = Box<dyn FnMut(&Request) -> bool + Send>;

pub(in crate::testing) enum Effect {
    Fault(Fault),
    /// The request is not sent, and hangs until the fault is lifted. Then its connection breaks.
    Stall,
    /// The incarnation ends just before the request would be sent.
    CrashBefore,
    /// The incarnation ends at the request, which is still served.
    CrashAfter,
}

pub(super) struct FaultRule {
    pub id: usize,
    pub effect: Effect,
    /// Whether its matcher is shown the requests that an older rule takes.
    sees_all: bool,
    matcher: Mutex<Matcher>,
    hits: watch::Sender<usize>,
    /// How many clients still wait for a request that hangs.
    hanging: AtomicUsize,
    lifted: watch::Sender<bool>,
}

/// A fault that is in force until this is dropped.
#[must_use = "the fault ends when this is dropped"]
pub struct Injection {
    faults: Faults,
    rule: Arc<FaultRule>,
}

/// Counts a hit once a request is over, even if its client gave up on it.
pub(super) struct HitOnDrop(pub Arc<FaultRule>);

struct Hanging<'a>(&'a FaultRule);

impl Faults {
    pub(super) fn add_rule(
        &self,
        effect: Effect,
        sees_all: bool,
        matches: impl FnMut(&Request) -> bool + Send + 'static,
    ) -> Injection {
        let mut state = self.state.lock();
        state.rules_made += 1;
        let rule = Arc::new(FaultRule {
            id: state.rules_made,
            effect,
            sees_all,
            matcher: Mutex::new(Box::new(matches)),
            hits: watch::Sender::new(0),
            hanging: AtomicUsize::new(0),
            lifted: watch::Sender::new(false),
        });
        state.rules.push(rule.clone());
        state.wake_bodies();
        Injection {
            faults: self.clone(),
            rule,
        }
    }
}

/// The rule that applies to a request itself, and not to the body of its answer.
pub(super) fn oldest_match(
    rules: Vec<Arc<FaultRule>>,
    request: &Request,
) -> Option<Arc<FaultRule>> {
    let mut oldest = None;
    for rule in rules {
        let is_asked = rule.body_fault().is_none() && (oldest.is_none() || rule.sees_all);
        if is_asked && rule.matches(request) {
            oldest.get_or_insert(rule);
        }
    }
    oldest
}

impl FaultRule {
    pub(super) fn matches(&self, request: &Request) -> bool {
        (self.matcher.lock())(request)
    }

    /// Its fault, if that hits the body of an answer and not the request.
    pub(super) fn body_fault(&self) -> Option<&Fault> {
        match &self.effect {
            Effect::Fault(fault) if fault.hits_the_body() => Some(fault),
            _ => None,
        }
    }

    pub(super) fn hit(&self) {
        self.hits.send_modify(|hits| *hits += 1);
    }

    /// Counts a hit, and counts the request as hanging until `end` completes.
    pub(super) async fn hang_until<T>(&self, end: impl Future<Output = T>) -> T {
        // This comes before the hit, so that whoever waits for the hit finds the request hanging.
        self.hanging.fetch_add(1, SeqCst);
        let _hanging = Hanging(self);
        self.hit();
        end.await
    }

    /// Waits until its [`Injection`] is dropped.
    pub(super) async fn lifted(&self) {
        // The wait cannot fail, since `self` holds the sender.
        let _ = self.lifted.subscribe().wait_for(|lifted| *lifted).await;
    }
}

impl Injection {
    /// How many requests it has hit.
    pub fn hits(&self) -> usize {
        *self.rule.hits.borrow()
    }

    /// Waits until it has hit a request.
    pub async fn reached(&self) {
        // The wait cannot fail, since `self` holds the sender.
        let _ = self.rule.hits.subscribe().wait_for(|hits| *hits > 0).await;
    }

    /// Whether a client still waits for a request that hangs.
    pub(in crate::testing) fn is_hanging(&self) -> bool {
        self.rule.hanging.load(SeqCst) > 0
    }
}

impl Drop for Injection {
    fn drop(&mut self) {
        let mut state = self.faults.state.lock();
        // `self` still holds the rule, so its matcher is not dropped under the lock.
        state.rules.retain(|rule| rule.id != self.rule.id);
        state.activity.note();
        state.wake_bodies();
        self.rule.lifted.send_replace(true);
    }
}

impl Drop for HitOnDrop {
    fn drop(&mut self) {
        self.0.hit();
    }
}

impl Drop for Hanging<'_> {
    fn drop(&mut self) {
        self.0.hanging.fetch_sub(1, SeqCst);
    }
}

impl fmt::Debug for Injection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Injection")
            .field("hits", &self.hits())
            .finish_non_exhaustive()
    }
}
