//! The keys that wait for the caches to apply this process's writes. They hold no slot meanwhile.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    task::{Context, Poll},
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::Instant;

use super::gates::Term;
use crate::{
    Result,
    internal::barrier::{Mark, Registry, RegistrySlot, WriteLog},
};

type Waited<Key> = (Arc<Key>, Arc<WriteLog>, Result<()>);

pub(super) struct OwnWrites<Key> {
    barriers: Vec<RegistrySlot>,
    /// Each key that waits for the writes of its last reconcile.
    tied: FuturesUnordered<BoxFuture<'static, Waited<Key>>>,
    /// The keys that wait for writes which could be anyone's, by the mark that they wait for.
    untied: BTreeMap<Mark, Arc<Key>>,
    /// The wait of the first of those. The others cannot end sooner.
    first_untied: Option<BoxFuture<'static, Result<()>>>,
    /// The term of leadership in which a reconcile last started, for each gate that names one, by
    /// its position and by the namespace that the term is for.
    terms: HashMap<(usize, Option<String>), u64>,
    /// When the caches were last told to list again for a new term.
    terms_began: Option<Mark>,
}

impl<Key: Send + Sync + 'static> OwnWrites<Key> {
    pub(super) fn new(barriers: Vec<RegistrySlot>) -> Self {
        Self {
            barriers,
            tied: FuturesUnordered::new(),
            untied: BTreeMap::new(),
            first_untied: None,
            terms: HashMap::new(),
            terms_began: None,
        }
    }

    /// Holds a key that has run until `log` is empty, and at least until `not_before`.
    pub(super) fn hold(&mut self, key: Arc<Key>, log: Arc<WriteLog>, not_before: Instant) {
        let wait = async move {
            if Instant::now() < not_before {
                tokio::time::sleep_until(not_before).await;
            }
            let result = log.applied_before(Mark::now()).await;
            (key, log, result)
        };
        self.tied.push(wait.boxed());
    }

    /// Notes the terms in which a reconcile is about to start. In a new one, the caches may not
    /// have the last leader's writes yet.
    pub(super) fn enter(&mut self, terms: &[Term]) {
        let mut is_new = false;
        for (position, term) in terms.iter().enumerate() {
            let last = self
                .terms
                .insert((position, term.namespace.clone()), term.number);
            is_new |= last != Some(term.number);
        }
        if !is_new {
            return;
        }
        for barrier in self.registries() {
            barrier.relist_all();
        }
        self.terms_began = Some(Mark::now());
    }

    /// Holds a key if an untied write from before its turn has not been applied. Later writes do
    /// not count, or a steady stream of them would starve it.
    pub(super) fn hold_if_behind(&mut self, key: &Arc<Key>, turn: Mark) -> bool {
        let is_behind = self.is_behind(self.terms_began.map_or(turn, |it| it.max(turn)));
        if is_behind {
            self.untied.insert(Mark::now(), key.clone());
        }
        is_behind
    }

    /// A key that may go on, or the error of a wait that has taken too long and carries on.
    pub(super) fn poll_released(&mut self, cx: &mut Context<'_>) -> Option<Result<Arc<Key>>> {
        if let Poll::Ready(Some((key, log, result))) = self.tied.poll_next_unpin(cx) {
            if result.is_err() {
                self.hold(key.clone(), log, Instant::now());
            }
            return Some(result.map(|()| key));
        }
        loop {
            let mark = *self.untied.keys().next()?;
            if !self.is_behind(mark) {
                self.first_untied = None;
                return self.untied.remove(&mark).map(Ok);
            }
            let mut wait = self
                .first_untied
                .take()
                .unwrap_or_else(|| self.wait_for(mark));
            match wait.poll_unpin(cx) {
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(error)) => return Some(Err(error)),
                Poll::Pending => {
                    self.first_untied = Some(wait);
                    return None;
                }
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.tied.len() + self.untied.len()
    }

    fn is_behind(&self, mark: Mark) -> bool {
        let mut barriers = self.barriers.iter().filter_map(|slot| slot.get());
        barriers.any(|barrier| barrier.untied.has_any_before(mark))
    }

    fn wait_for(&self, mark: Mark) -> BoxFuture<'static, Result<()>> {
        let barriers = self.registries();
        let wait = async move {
            for barrier in barriers {
                barrier.untied.applied_before(mark).await?;
            }
            Ok(())
        };
        wait.boxed()
    }

    /// Each barrier once, though several caches share it.
    fn registries(&self) -> Vec<Arc<Registry>> {
        let known = self.barriers.iter().filter_map(|slot| slot.get());
        let mut barriers: Vec<_> = known.cloned().collect();
        barriers.sort_by_key(Arc::as_ptr);
        barriers.dedup_by_key(|barrier| Arc::as_ptr(barrier));
        barriers
    }
}
