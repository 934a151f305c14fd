//! Before something is removed, confirms on the API server every input that the decision came from.
//!
//! 1. The caller observes the objects that are to be removed.
//! 2. [`Inputs::read`] repeats on the API server every read of a cache that the reconcile's scope has recorded, and
//!    reads each object that the caller [names](Named). The requests run concurrently.
//! 3. [`Inputs::allow`] permits the removal if no input has changed. The reconcile's own writes do not count as
//!    changes.
//! 4. Otherwise the result is a conflict, and `waiting.rs` notes the live versions for the object to remove. A
//!    later reconcile may remove the object if its caches had reached those versions, because its view is then no
//!    older than step 1. So an input that changes all the time does not keep the object for ever.

mod waiting;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream};
use kube_client::core::ObjectMeta;

use crate::{
    Error, ErrorKind, Result,
    internal::{
        barrier::Stamp,
        client::{LiveVersions, Query, ResourceClient},
        key::Key,
    },
    scope::{
        Answer, Confirmed, ExpectedVersion, LiveComparison, OwnWrites, Question, Read, Reads,
        Scope, Source, SourceId,
    },
};

/// How many inputs are read at once.
const CONCURRENCY: usize = 16;
/// A removal that a changed input has held up is tried again after this long at most.
const RECHECK: Duration = Duration::from_secs(1);
/// For how long one confirmation also covers removals of other objects that the caches had before it began.
const REUSED_FOR: Duration = Duration::from_secs(1);

/// An input that did not come from one of our caches, or that may not have.
#[derive(Clone)]
pub(crate) struct Named {
    pub api: ResourceClient,
    pub key: Key,
    /// The version that the caller saw, or `None` if the caller found no object.
    pub seen: Option<Stamp>,
    pub live: Live,
}

/// Where the live version of a named input comes from.
#[derive(Clone)]
pub(crate) enum Live {
    Get,
    /// A list by name, for a caller that may lack the verb `get`.
    List,
    /// The caller has just read the object live.
    Known(Arc<ObjectMeta>),
}

/// One input of a decision.
enum DecisionInput {
    Read(Arc<dyn Source>, Read),
    Named(Named),
}

/// Recognizes an input from one reconcile to the next.
#[derive(Clone, PartialEq, Eq, Hash)]
enum InputId {
    Read(SourceId, Question),
    Named(String, Key),
}

/// The inputs of a decision, each with what a live read has said about it.
pub(crate) struct Inputs(Vec<(DecisionInput, LiveComparison)>);

impl Inputs {
    /// Reads the inputs live. Call this after the objects to remove have been observed.
    ///
    /// # Errors
    ///
    /// The error of a live read, or the error of an earlier read of a cache that failed or was incomplete.
    pub(crate) async fn read(named: Vec<Named>) -> Result<Self> {
        let scope = Scope::current().unwrap_or_default();
        Self::compare(recorded(scope.reads())?, named, scope.own_writes()).await
    }

    /// As [`read`](Self::read), for one input alone.
    pub(crate) async fn read_only(named: Named) -> Result<Self> {
        Self::compare(
            Vec::new(),
            vec![named],
            Scope::current().unwrap_or_default().own_writes(),
        )
        .await
    }

    async fn compare(
        mut inputs: Vec<DecisionInput>,
        named: Vec<Named>,
        own: OwnWrites,
    ) -> Result<Self> {
        inputs.retain(|input| !named.iter().any(|named| named.covers(input, &own)));
        inputs.extend(named.into_iter().map(DecisionInput::Named));

        let comparisons: Vec<_> = inputs.iter().map(|input| input.compare(&own)).collect();
        let comparisons: Vec<_> = stream::iter(comparisons)
            .buffered(CONCURRENCY)
            .try_collect()
            .await?;
        Ok(Self(inputs.into_iter().zip(comparisons).collect()))
    }

    /// Whether `object`, which was observed before the inputs were read, may be removed.
    ///
    /// # Errors
    ///
    /// A conflict that names an input which has changed.
    pub(crate) fn allow(&self, object: &ObjectMeta) -> Result<()> {
        let Some(changed) = self.changed() else {
            return Ok(());
        };
        if waiting::has_waited_enough(object, &self.0) {
            return Ok(());
        }
        Scope::note_recheck(RECHECK);
        let message = format!(
            "nothing is removed on an outdated view: {changed} has changed since the reconcile \
             read it"
        );
        Err(Error::new(ErrorKind::Conflict, message))
    }

    /// Notes that a reconcile was not allowed to remove something from `object`, and has written its other changes
    /// as `version`. That version holds only what the reconcile knew, so the wait need not begin again.
    pub(crate) fn keep_waiting(object: &ObjectMeta, version: &str) {
        waiting::move_on(object, version);
    }

    /// [`read`](Self::read) and [`allow`](Self::allow), for one object of `resource`. A reconcile that removes many
    /// objects which it found in a cache reads its inputs once, and not once for each object.
    pub(crate) async fn confirm(resource: &str, object: &ObjectMeta) -> Result<()> {
        let Some(scope) = Scope::current() else {
            return Ok(());
        };
        let reads = scope.reads();
        if scope
            .confirmed
            .lock()
            .as_ref()
            .is_some_and(|it| serves(it, &reads, resource, object))
        {
            return Ok(());
        }
        let confirmed = Confirmed {
            began: Instant::now(),
            reads: reads.count,
            positions: reads
                .by_source
                .iter()
                .map(|it| it.source.position())
                .collect(),
        };
        let inputs = Box::pin(Self::read(Vec::new())).await?;
        if inputs.changed().is_none() {
            *scope.confirmed.lock() = Some(confirmed);
        }
        inputs.allow(object)
    }

    fn changed(&self) -> Option<&str> {
        self.0
            .iter()
            .find_map(|(_, comparison)| comparison.changed.as_deref())
    }
}

/// The reads that a decision may rest on.
fn recorded(reads: Reads) -> Result<Vec<DecisionInput>> {
    let mut inputs = Vec::new();
    for mut of_source in reads.by_source {
        of_source.deduplicate();
        for read in of_source.reads {
            match &read.answer {
                Answer::Whole => inputs.push(DecisionInput::Read(of_source.source.clone(), read)),
                Answer::Incomplete(error) => {
                    return Err(error.prefixed("nothing is removed after a read that failed"));
                }
                Answer::OnlyTrigger => {}
            }
        }
    }
    Ok(inputs)
}

/// Whether an earlier confirmation also covers `object`. It does if a cache had this very version of the object
/// before that confirmation began, because the confirmation then came after an observation of the object.
fn serves(confirmed: &Confirmed, reads: &Reads, resource: &str, object: &ObjectMeta) -> bool {
    let version = object.resource_version.as_deref().map(Stamp::of);
    let mut sources = reads
        .by_source
        .iter()
        .map(|it| &it.source)
        .zip(&confirmed.positions);
    confirmed.reads == reads.count
        && confirmed.began.elapsed() < REUSED_FOR
        && version.is_some()
        && sources.any(|(source, position)| {
            source.resource() == resource
                && source.version_at(&Key::of(object), *position) == version
        })
}

impl DecisionInput {
    fn id(&self) -> InputId {
        match self {
            Self::Read(source, read) => InputId::Read(SourceId::of(source), read.question.clone()),
            Self::Named(named) => InputId::Named(named.resource(), named.key.clone()),
        }
    }

    fn compare<'a>(&'a self, own: &'a OwnWrites) -> BoxFuture<'a, Result<LiveComparison>> {
        match self {
            Self::Read(source, read) => source.compare(read, own),
            Self::Named(named) => named.compare(own).boxed(),
        }
    }

    /// Whether the caller's view of this input was no older than a live read that gave `versions`.
    fn had_reached(&self, versions: &[(Option<String>, Stamp)]) -> bool {
        !versions.is_empty()
            && match self {
                Self::Read(source, read) => source.had_reached(read, versions),
                Self::Named(named) => versions
                    .iter()
                    .all(|(_, live)| named.seen.is_some_and(|seen| seen.is_at_least(*live))),
            }
    }
}

impl Named {
    /// An object as the caller saw it.
    pub(crate) fn object(api: ResourceClient, seen: &ObjectMeta, live: Live) -> Self {
        Self {
            api,
            key: Key::of(seen),
            seen: seen.resource_version.as_deref().map(Stamp::of),
            live,
        }
    }

    fn resource(&self) -> String {
        self.api.endpoint.to_string()
    }

    fn expected<'a>(&self, seen: Option<Stamp>, own: &'a OwnWrites) -> ExpectedVersion<'a> {
        own.expected(&self.resource(), &self.key, seen)
    }

    /// Whether `input` is a read of this very object, so that one request serves both.
    fn covers(&self, input: &DecisionInput, own: &OwnWrites) -> bool {
        let DecisionInput::Read(source, read) = input else {
            return false;
        };
        matches!(&read.question, Question::Object(key) if *key == self.key)
            && source.resource() == self.resource()
            && self.seen.is_some()
            && self.expected(source.version_at(&self.key, read.position), own)
                == self.expected(self.seen, own)
    }

    async fn compare(&self, own: &OwnWrites) -> Result<LiveComparison> {
        let live = match &self.live {
            Live::Get => self.api.version_of(&self.key).await?,
            Live::List => {
                self.api
                    .version_by_list(&self.key, &Query::default())
                    .await?
            }
            Live::Known(meta) => LiveVersions::of(&self.key, Some(meta)),
        };
        let is_same = self.expected(self.seen, own).is_met_by(live.get(&self.key));
        Ok(live.into_comparison(
            (!is_same).then(|| format!("{} {:?}", self.resource(), self.key.to_string())),
        ))
    }
}
