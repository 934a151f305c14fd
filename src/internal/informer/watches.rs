//! Gives the informers of one context a single reflector for each kind, namespace and selector.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Weak},
};

use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::{
    handle::ReflectorHandle,
    members::{Member, Members},
    reflector::Reflector,
    settings::Timeouts,
    source::WatchSource,
};
use crate::internal::client::Query;

/// The running reflectors of the whole process.
static REFLECTORS: LazyLock<Mutex<HashMap<ReflectorKey, Weak<ReflectorTask>>>> =
    LazyLock::new(Mutex::default);

/// Everything that decides how a reflector behaves. Informers with equal keys share a reflector.
#[derive(PartialEq, Eq, Hash)]
struct ReflectorKey {
    context: usize,
    api_version: String,
    resource: String,
    namespace: String,
    query: Query,
    timeouts: Timeouts,
    is_optional: bool,
}

/// A reflector's task, which stops when its last member has left.
struct ReflectorTask {
    members: Arc<Members>,
    task: AbortHandle,
}

/// Dropping a membership removes the member from its reflector.
pub(super) struct Membership {
    running: Arc<ReflectorTask>,
    pub handle: Arc<ReflectorHandle>,
}

impl Membership {
    /// Adds `member` to the reflector of its namespace, and starts that reflector if there is none.
    pub(super) fn new(source: &Arc<WatchSource>, member: Member) -> Self {
        let handle = member.handle.clone();
        let subject = ReflectorKey {
            context: source.api.context.id(),
            api_version: source.api.endpoint.api_version(),
            resource: source.api.endpoint.resource.clone(),
            namespace: handle.key.clone(),
            query: source.query.clone(),
            timeouts: source.timeouts,
            is_optional: source.is_optional,
        };
        let mut all = REFLECTORS.lock();
        if let Some(running) = all.get(&subject).and_then(Weak::upgrade)
            && running.members.join(member.clone())
        {
            return Self { running, handle };
        }
        let members = Arc::new(Members::default());
        members.join(member);
        let reflector = Reflector::new(source.clone(), members.clone(), handle.key.clone());
        let task = tokio::spawn(reflector.run()).abort_handle();
        let running = Arc::new(ReflectorTask { members, task });
        // Stopped reflectors are removed from the map only when the map would otherwise grow.
        if all.len() == all.capacity() {
            all.retain(|_, it| it.strong_count() > 0);
        }
        all.insert(subject, Arc::downgrade(&running));
        Self { running, handle }
    }
}

impl Drop for ReflectorTask {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.running.members.leave(&self.handle);
    }
}
