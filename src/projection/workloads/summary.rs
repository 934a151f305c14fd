//! What is kept of a workload, and how the summaries add up to the uses of one object's keys.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{
    Error, Result,
    internal::{
        json::cursor::{Cursor, Stop},
        pod_spec::{KeyReference, Spec, WorkloadTemplate},
    },
    projection::{KeySource, KeyUse},
};

pub(super) const REVISION: &str = "ControllerRevision";

#[derive(Default)]
pub(super) struct Summary {
    references: Vec<KeyReference>,
    /// The revisions that a StatefulSet may make pods from.
    revisions: Vec<String>,
    /// Whether this is a ControllerRevision that holds no pod template. Controllers other than the
    /// built-in ones may store anything in a revision.
    lacks_template: bool,
}

/// The fields of a pod, or of something that makes pods, that its summary depends on.
#[derive(Default)]
struct Workload<'a> {
    spec: Spec,
    status: WorkloadStatus,
    /// What a ControllerRevision holds.
    data: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadStatus {
    conditions: Option<Vec<Condition>>,
    current_revision: Option<String>,
    update_revision: Option<String>,
}

/// The fields are enums, so that decoding them allocates nothing.
#[derive(Deserialize)]
struct Condition {
    r#type: ConditionType,
    status: ConditionStatus,
}

#[derive(Deserialize, PartialEq)]
enum ConditionType {
    Complete,
    Failed,
    #[serde(other)]
    Other,
}

#[derive(Deserialize, PartialEq)]
enum ConditionStatus {
    True,
    #[serde(other)]
    Other,
}

impl WorkloadStatus {
    fn job_has_finished(&self) -> bool {
        self.conditions.iter().flatten().any(|condition| {
            condition.r#type != ConditionType::Other && condition.status == ConditionStatus::True
        })
    }
}

impl Summary {
    /// The name and the summary of the next object, in one pass over its bytes.
    pub(super) fn read(cursor: &mut Cursor<'_>, kind: &str) -> Result<(String, Self), Stop> {
        let mut workload = Workload::default();
        let (meta, _) = cursor.object_with(|cursor, member| {
            match member {
                "spec" => workload.spec = cursor.value()?,
                // A pod's status is large, and the query has left out finished pods already.
                "status" if kind != "Pod" => workload.status = cursor.value()?,
                "data" => workload.data = cursor.value()?,
                _ => cursor.skip()?,
            }
            Ok(())
        })?;
        Ok((meta.name.into(), Self::of(workload, kind)))
    }

    fn of(workload: Workload<'_>, kind: &str) -> Self {
        let Workload { spec, status, data } = workload;
        match kind {
            "ReplicaSet" if spec.replicas == Some(0) => Self::default(),
            "Job" if status.job_has_finished() => Self::default(),
            REVISION => Self::of_revision(data),
            _ => Self {
                references: spec.references(),
                revisions: revisions_in_use(&spec, status),
                lacks_template: false,
            },
        }
    }

    fn of_revision(data: Option<&RawValue>) -> Self {
        match data.map(|data| serde_json::from_str::<WorkloadTemplate>(data.get())) {
            Some(Ok(template)) => Self {
                references: template.spec.references(),
                ..Self::default()
            },
            _ => Self {
                lacks_template: true,
                ..Self::default()
            },
        }
    }
}

fn revisions_in_use(spec: &Spec, status: WorkloadStatus) -> Vec<String> {
    let mut revisions = Vec::new();
    // With `OnDelete`, every new pod is of the update revision, and `currentRevision` may never
    // advance.
    let strategy = spec.update_strategy.as_ref();
    if strategy.is_none_or(|strategy| strategy.r#type != "OnDelete") {
        revisions.extend(status.current_revision);
    }
    revisions.extend(status.update_revision);
    revisions
}

/// Gathers the uses of one object's keys. StatefulSets must be added before revisions.
pub(super) struct UseCollector<'a> {
    source: &'a KeySource,
    uses: Vec<KeyUse>,
    /// Each revision that is in use, and the StatefulSet that uses it.
    revisions: HashMap<String, String>,
}

impl<'a> UseCollector<'a> {
    pub(super) fn new(source: &'a KeySource) -> Self {
        Self {
            source,
            uses: Vec::new(),
            revisions: HashMap::new(),
        }
    }

    pub(super) fn needs_revisions(&self) -> bool {
        !self.revisions.is_empty()
    }

    /// Adds one object. `summary` is `Err` if the object does not decode.
    pub(super) fn add(
        &mut self,
        kind: &str,
        name: &str,
        summary: Result<&Summary, &Error>,
    ) -> Result<()> {
        if kind == REVISION {
            return self.add_revision(name, summary);
        }
        let summary = summary.map_err(Error::clone)?;
        let holder = || format!("{kind}/{name}");
        self.uses
            .extend(self.source.uses_among(&summary.references, holder));
        for revision in &summary.revisions {
            self.revisions.insert(revision.clone(), name.to_owned());
        }
        Ok(())
    }

    fn add_revision(&mut self, name: &str, summary: Result<&Summary, &Error>) -> Result<()> {
        // A revision that no StatefulSet uses makes no pods, so it need not even decode.
        let Some(stateful_set) = self.revisions.get(name) else {
            return Ok(());
        };
        let summary = summary.map_err(Error::clone)?;
        if summary.lacks_template {
            return Err(Error::invalid(format!(
                "{REVISION} {}/{name} holds no pod template",
                self.source.namespace()
            )));
        }
        let holder = || format!("StatefulSet/{stateful_set} (revision {name})");
        self.uses
            .extend(self.source.uses_among(&summary.references, holder));
        Ok(())
    }

    pub(super) fn finish(self) -> Vec<KeyUse> {
        self.uses
    }
}
