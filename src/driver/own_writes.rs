//! The keys that wait for the caches to apply this process's writes. A waiting key takes no concurrency slot.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    task::{Context, Poll},
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::Instant;

use super::gates::LeaderTerm;
use crate::{
    Result,
    internal::barrier::{Moment, WriteLog},
};

/// A key, and since when it has waited.
type HeldKey<Key> = (Arc<Key>, Instant);
type Waited<Key> = (HeldKey<Key>, Arc<WriteLog>, Result<()>);

pub(super) struct WriteWaits<Key> {
    /// The contexts whose barriers the driver waits for.
    contexts: Vec<crate::Context>,
    /// Each key that waits for the writes of its own last reconcile.
    scoped: FuturesUnordered<BoxFuture<'static, Waited<Key>>>,
    /// The keys that wait for writes which were made outside any reconcile, by the namespace of the key.
    unscoped: HashMap<Option<String>, Line<Key>>,
    /// The latest term of leadership of each gate that names one, by the gate's position and by the
    /// namespace that the term is for.
    terms: HashMap<(usize, Option<String>), u64>,
    /// When the latest of those terms was entered.
    terms_began: Option<Moment>,
}

/// The waiting keys of one namespace. Each key waits for the writes from before its moment.
struct Line<Key> {
    keys: BTreeMap<Moment, HeldKey<Key>>,
    /// The wait of the first key. The waits of the other keys cannot end sooner.
    first: Option<BoxFuture<'static, Result<()>>>,
}

impl<Key: Send + Sync + 'static> WriteWaits<Key> {
    pub(super) fn new(contexts: Vec<crate::Context>) -> Self {
        let mut own_writes = Self {
            contexts: Vec::new(),
            scoped: FuturesUnordered::new(),
            unscoped: HashMap::new(),
            terms: HashMap::new(),
            terms_began: None,
        };
        for context in &contexts {
            own_writes.add_context(context);
        }
        own_writes
    }

    pub(super) fn add_context(&mut self, context: &crate::Context) {
        if !self
            .contexts
            .iter()
            .any(|it| Arc::ptr_eq(it.barrier(), context.barrier()))
        {
            self.contexts.push(context.clone());
        }
    }

    pub(super) fn is_dry_run(&self) -> bool {
        self.contexts.iter().any(crate::Context::is_dry_run)
    }

    /// Holds a key that has run until `log` is empty, and at least until `not_before`.
    pub(super) fn hold(&mut self, key: Arc<Key>, log: Arc<WriteLog>, not_before: Instant) {
        self.hold_since((key, not_before), log);
    }

    fn hold_since(&mut self, key: HeldKey<Key>, log: Arc<WriteLog>) {
        let not_before = key.1;
        let wait = async move {
            if Instant::now() < not_before {
                tokio::time::sleep_until(not_before).await;
            }
            let result = log.applied_before(Moment::now()).await;
            (key, log, result)
        };
        self.scoped.push(wait.boxed());
    }

    /// Notes the terms in which a reconcile is about to start. In a new term, the caches may not have
    /// the last leader's writes yet.
    pub(super) fn enter(&mut self, terms: &[LeaderTerm]) {
        for (position, term) in terms.iter().enumerate() {
            if self
                .terms
                .insert((position, term.namespace.clone()), term.number)
                == Some(term.number)
            {
                continue;
            }
            for context in &self.contexts {
                context
                    .barrier()
                    .enter_term(term.namespace.as_deref(), term.number);
            }
            self.terms_began = Some(Moment::now());
        }
    }

    /// Holds a key if the caches have yet to apply a write that was made before `moment` and outside any reconcile.
    /// Later writes do not count, or a steady stream of writes would starve the key.
    ///
    /// `has_own_keys` says whether a namespace has reconciled objects of its own. A write in such a
    /// namespace does not hold back the keys of the others.
    pub(super) fn hold_if_behind(
        &mut self,
        key: &Arc<Key>,
        namespace: Option<&str>,
        moment: Moment,
        has_own_keys: impl Fn(&str) -> bool,
    ) -> bool {
        let moment = self.terms_began.map_or(moment, |began| began.max(moment));
        if log_behind(&self.contexts, namespace, moment, has_own_keys).is_none() {
            return false;
        }
        let line = self.unscoped.entry(namespace.map(str::to_owned));
        let line = line.or_insert_with(|| Line {
            keys: BTreeMap::new(),
            first: None,
        });
        line.keys
            .insert(Moment::now(), (key.clone(), Instant::now()));
        true
    }

    /// Adds the keys whose wait is over to `released`. If a wait has taken too long, returns its error, and the key
    /// keeps waiting.
    pub(super) fn poll_released(
        &mut self,
        cx: &mut Context<'_>,
        has_own_keys: impl Fn(&str) -> bool,
        released: &mut Vec<HeldKey<Key>>,
    ) -> Result<()> {
        while let Poll::Ready(Some((key, log, result))) = self.scoped.poll_next_unpin(cx) {
            if result.is_err() {
                self.hold_since(key, log);
                return result;
            }
            released.push(key);
        }
        let mut result = Ok(());
        self.unscoped.retain(|namespace, line| {
            let behind =
                |moment| log_behind(&self.contexts, namespace.as_deref(), moment, &has_own_keys);
            if let Err(error) = line.poll(cx, behind, released) {
                result = Err(error);
            }
            !line.keys.is_empty()
        });
        result
    }

    pub(super) fn len(&self) -> usize {
        self.scoped.len()
            + self
                .unscoped
                .values()
                .map(|line| line.keys.len())
                .sum::<usize>()
    }
}

impl<Key> Line<Key> {
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        log_behind: impl Fn(Moment) -> Option<Arc<WriteLog>>,
        released: &mut Vec<HeldKey<Key>>,
    ) -> Result<()> {
        while let Some(first) = self.keys.first_entry() {
            if let Some(wait) = &mut self.first {
                let Poll::Ready(result) = wait.poll_unpin(cx) else {
                    break;
                };
                self.first = None;
                result?;
            }
            let moment = *first.key();
            match log_behind(moment) {
                Some(log) => {
                    self.first = Some(async move { log.applied_before(moment).await }.boxed())
                }
                None => released.push(first.remove()),
            }
        }
        Ok(())
    }
}

/// A log with an unapplied write from before `moment` that the keys of `namespace` must wait for.
fn log_behind(
    contexts: &[crate::Context],
    namespace: Option<&str>,
    moment: Moment,
    has_own_keys: impl Fn(&str) -> bool,
) -> Option<Arc<WriteLog>> {
    let matters = |other: &str| namespace.is_none_or(|it| it == other) || !has_own_keys(other);
    contexts
        .iter()
        .find_map(|context| context.barrier().unscoped_log_behind(moment, matters))
}
