//! Judges a run with no invariant, by setting it beside two clean runs.

mod aliases;
mod baseline;
mod diff;
mod fields;
mod snapshot;

use std::time::Duration;

use kube_client::Client;
use tokio::time::{Instant, sleep};

pub(super) use self::{
    aliases::{Aliases, NAMESPACE},
    baseline::Baseline,
    snapshot::Snapshot,
};
use super::{search::Context, supervisor::Supervisor};
use crate::{
    internal::{backoff::Backoff, deadline},
    testing::history::History,
};

/// Decides when a step's work is done, and whether it was done right.
pub(super) struct Judge<'a> {
    pub context: &'a Context<'a>,
    pub supervisor: &'a Supervisor,
    pub history: &'a History,
    pub aliases: &'a Aliases,
    /// Whether no watch lags in this run, so that no step can have passed unseen.
    pub sees_every_step: bool,
    /// The client with which to collect garbage, if the explorer is to.
    pub collector: Option<&'a Client>,
}

impl Judge<'_> {
    /// Waits until the cluster is as a clean run left it after `step`, and nothing has changed for
    /// `quiet`. A clean run waits only for the quiet.
    pub(super) async fn converge(&self, step: usize, quiet: Duration) -> Result<Snapshot, String> {
        let settings = self.context.settings;
        let started = Instant::now();
        let end = deadline::after(settings.patience.saturating_add(quiet));
        let mut backoff = Backoff::new(Duration::from_millis(25), Duration::from_millis(400));
        loop {
            self.supervisor.settle().await;
            // This is noted before the cluster is read, so that the last look starts after the end.
            let is_late = deadline::left(end).is_zero();
            let last_change = self.history.last_change();
            let unchanged_for = last_change.unwrap_or(started).max(started).elapsed();
            let snapshot = self.read().await.map_err(|error| error.to_string())?;
            let is_current = self.history.last_change() == last_change;

            let mut difference = None;
            if let Some(baseline) = self.context.baseline {
                // A surplus create or delete cannot be undone, so there is no use in waiting.
                difference =
                    baseline.compare(step, &snapshot, self.aliases, self.sees_every_step)?;
            }
            if difference.is_none() && is_current && unchanged_for >= quiet {
                return Ok(snapshot);
            }
            if is_late {
                let has_stopped = is_current && unchanged_for >= settings.quiet;
                return Err(match difference {
                    Some(difference) if has_stopped => difference,
                    _ => self.never_stops(step),
                });
            }
            match difference {
                Some(_) => sleep(backoff.next_pause()).await,
                None => sleep(quiet.saturating_sub(unchanged_for)).await,
            }
        }
    }

    /// Reads the cluster, and collects its garbage. Doing so changes the history, from which the
    /// caller can tell that the snapshot is out of date.
    async fn read(&self) -> crate::Result<Snapshot> {
        let snapshot = Snapshot::read(self.history).await?;
        if let Some(client) = self.collector {
            snapshot.collect_garbage(client).await?;
        }
        Ok(snapshot)
    }

    fn never_stops(&self, step: usize) -> String {
        let headline = format!("the operator never stops writing in step {step}");
        let records = self.history.records();
        let Some((last, earlier)) = records.split_last() else {
            return headline;
        };
        let key = self.aliases.key(&last.collection, &last.name);
        let Some(before) = earlier.iter().rfind(|it| it.uid == last.uid) else {
            return format!("{headline}; its last write was to {key}");
        };
        // The values are not masked, since what changes is most often a time.
        let before = fields::of(before.object(), &str::to_owned);
        let after = fields::of(last.object(), &str::to_owned);
        let change = diff::object(&key, &before, &after);
        format!("{headline}; its last write changed (- before, + after):{change}")
    }
}
