//! One pass of the propagator, over everything, one namespace or one object:
//!
//! 1. Wait for the gates, and for the cache's first sync (`first_sync.rs`).
//! 2. Check the deletes that earlier passes left unchecked (`check_after_delete.rs`).
//! 3. Compare the sources and the copies in the cache, and nominate the copies that look wrong
//!    (`nominate.rs`).
//! 4. Reconcile each nominated copy from live reads, several at a time (`copy.rs`).

use futures::{Stream, StreamExt, stream};
use kube_client::core::NamespaceScope;
use serde::Serialize;
use tracing::Instrument;

use super::{
    Propagator,
    first_sync::FirstSync,
    nominate::{Nominator, ReadFrom},
};
use crate::{
    Report, Result,
    cache::Object,
    gate::{State, settle},
    internal::{
        names,
        pass::{Extent, Pass, SYNC_WAIT},
    },
    propagation::Rule,
    scope::Scope,
};

impl<K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> Propagator<K, R> {
    pub(super) async fn pass(&self, scope: Extent<'_>, read_from: ReadFrom) -> Result<Report> {
        let mut pass = Pass::begin("propagation", scope, &self.controls);
        // The run is boxed to keep the caller's future small.
        let run = Box::pin(self.run(scope, read_from, &mut pass.report));
        let result = run.instrument(pass.span.clone()).await;
        // Copies finish in any order. The report is sorted so that a status which shows it stays
        // the same from pass to pass.
        pass.report.sort_by_subject();
        pass.end(result)
    }

    async fn run(&self, scope: Extent<'_>, read_from: ReadFrom, report: &mut Report) -> Result<()> {
        self.check_input(scope)?;
        let first_sync = FirstSync::begin(&self.cache, &self.controls.gate);
        let gate = settle(&self.controls.gate, scope.namespace(), SYNC_WAIT).await;
        // A standby has nothing to do, so it does not wait for its cache.
        if gate.state() == State::Standby {
            return gate.check();
        }
        let gates_open = match scope.namespace() {
            // A sweep does all that it can in the healthy namespaces, and then returns the error.
            None => {
                report.resync();
                let cache_open = first_sync.wait_for_all().await;
                gate.check().and(cache_open)
            }
            Some(namespace) => {
                gate.check()?;
                first_sync.wait_for(namespace).await?;
                if !first_sync.wait_for_the_rest().await {
                    // A namespace that is still to sync may have a source or a copy that matters.
                    report.resync();
                }
                Ok(())
            }
        };

        let unchecked = self.unchecked_deletes.take(scope).into_iter();
        let checks: Vec<_> = unchecked
            .map(|delete| self.check_earlier_delete(delete))
            .collect();
        self.run_concurrently(stream::iter(checks), report).await;

        let nominator = Nominator::new(self, report, first_sync);
        // What the rule reads here only selects the copies to check, so it need not be confirmed
        // before a delete.
        let nominees = Scope::branch()
            .enter(nominator.nominate(scope, read_from))
            .await?;
        // With a closure that takes a reference, the compiler cannot prove that this future is Send.
        let work = stream::iter(0..nominees.len()).map(|at| self.reconcile_copy(&nominees[at]));
        self.run_concurrently(work, report).await;
        gates_open
    }

    fn check_input(&self, scope: Extent<'_>) -> Result<()> {
        if let Some(error) = &self.invalid {
            return Err(error.clone());
        }
        if let Some(namespace) = scope.namespace() {
            names::namespace(namespace)?;
        }
        if let Extent::Object(_, name) = scope {
            names::segment(name)?;
        }
        Ok(())
    }

    async fn run_concurrently(
        &self,
        work: impl Stream<Item = impl Future<Output = Report>> + Unpin,
        report: &mut Report,
    ) {
        let mut reports = work.buffer_unordered(self.concurrency);
        while let Some(done) = reports.next().await {
            report.merge(done);
        }
    }
}
