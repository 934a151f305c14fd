//! Whether a reconciler or a writer may write now.

use super::{Gates, ReadinessGate, readiness_of, term::while_open};
use crate::{Context, Result, internal::kept_log::KeptLog, scope};

/// What every reconciler or writer has: its gates, its dry-run setting, and a memory of what it has logged.
#[derive(Clone, Debug, Default)]
pub(crate) struct Controls {
    pub gate: Gates,
    pub kept_log: KeptLog,
    /// The contexts behind the gates.
    contexts: Vec<Context>,
    /// The reconciler's or writer's own setting. `false` does not override a context's dry run.
    dry_run: bool,
}

impl Controls {
    pub(crate) fn of(contexts: impl IntoIterator<Item = Context>) -> Self {
        let mut controls = Self::default();
        for context in contexts {
            controls.add_gate(context);
        }
        controls
    }

    pub(crate) fn add_gate(&mut self, gate: impl ReadinessGate + 'static) {
        self.contexts.extend(gate.contexts());
        self.gate = std::mem::take(&mut self.gate).with(gate);
    }

    pub(crate) fn set_dry_run(&mut self, dry_run: bool) {
        self.dry_run = dry_run;
    }

    pub(crate) fn is_dry_run(&self) -> bool {
        self.dry_run || scope::is_dry_run() || self.contexts.iter().any(Context::is_dry_run)
    }

    /// `Ok` if the gates are open for `namespace`.
    pub(crate) fn check(&self, namespace: Option<&str>) -> Result<()> {
        readiness_of(&self.gate, namespace).check()
    }

    /// Sends a write if the gates are open, and abandons the write if the term of leadership ends.
    /// In a dry run this only checks the gates, and returns `None`.
    ///
    /// The outer error means that the write was not sent.
    pub(crate) async fn write<T>(
        &self,
        namespace: Option<&str>,
        write: impl Future<Output = Result<T>>,
    ) -> Result<Option<Result<T>>> {
        if self.is_dry_run() {
            return self.check(namespace).map(|()| None);
        }
        let ended = while_open(&self.gate, namespace, write).await?;
        Ok(Some(ended.flatten()))
    }
}
