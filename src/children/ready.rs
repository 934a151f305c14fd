//! What a child's status says about it: ready, waiting or failed. Built-in kinds follow kstatus.

use serde_json::Value;

use crate::internal::{client::Endpoint, kinds::is_built_in};

/// The conditions that custom kinds use in place of `Ready`. All that an object has must be true.
const CONVENTIONAL: [&str; 10] = [
    "Available",
    "Programmed",
    "Accepted",
    "ResolvedRefs",
    "Established",
    "Healthy",
    "Succeeded",
    "Complete",
    "Synced",
    "Reconciled",
];

pub(super) const UNSEEN: &str = "its controller has not seen its latest generation";
pub(super) const NO_RULE: &str = "its status has no condition Ready, nor another conventional \
                                  one; say when it is ready with Child::ready_when";

/// Whether a child is ready. The messages contain no counts, because they end up in the parent's status, where each
/// change costs a write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum ChildReadiness {
    Ready,
    Waiting(String),
    Failed(String),
    /// An object of a custom kind has no status. It is ready if its kind never has one.
    NoStatus,
}

/// All that a pass wants to know about one version's status.
#[derive(Clone, Debug)]
pub(super) struct ChildHealth {
    pub verdict: ChildReadiness,
    /// Whether the child is a pod that has failed, or that has exited although it should always run.
    pub is_dead: bool,
    /// Whether the pod is scheduled, and whether it is running. This orders the pods that are not ready.
    pub progress: (bool, bool),
}

struct Status<'a> {
    object: &'a Value,
    status: &'a Value,
}

pub(super) fn health(endpoint: &Endpoint, object: &Value) -> ChildHealth {
    let status = Status {
        object,
        status: &object["status"],
    };
    let phase = &status.status["phase"];
    let has_ended =
        phase == "Failed" || (phase == "Succeeded" && object["spec"]["restartPolicy"] == "Always");
    ChildHealth {
        verdict: status.verdict(&endpoint.group, &endpoint.kind),
        is_dead: endpoint.is("", "Pod") && has_ended,
        progress: (object["spec"]["nodeName"].is_string(), phase == "Running"),
    }
}

/// Whether the status is about an older generation.
fn is_behind(object: &Value) -> bool {
    let observed = object["status"]["observedGeneration"].as_i64();
    observed.is_some() && observed < object["metadata"]["generation"].as_i64()
}

fn ready_if(is_ready: bool, otherwise: &str) -> ChildReadiness {
    if is_ready {
        ChildReadiness::Ready
    } else {
        ChildReadiness::Waiting(otherwise.into())
    }
}

fn failed(condition: &Value) -> ChildReadiness {
    let reason = condition["reason"].as_str().or(condition["type"].as_str());
    ChildReadiness::Failed(crate::internal::text::excerpt(
        reason.unwrap_or_default(),
        200,
    ))
}

impl<'a> Status<'a> {
    fn verdict(&self, group: &str, kind: &str) -> ChildReadiness {
        if self.object["metadata"]["deletionTimestamp"].is_string() {
            return ChildReadiness::Waiting("it is terminating".into());
        }
        let reports_generation = group == "apps" && kind != "ControllerRevision"
            || matches!(
                (group, kind),
                ("", "ReplicationController") | ("policy", "PodDisruptionBudget")
            );
        if is_behind(self.object) || (reports_generation && self.count("observedGeneration") == 0) {
            return ChildReadiness::Waiting(UNSEEN.into());
        }
        match (group, kind) {
            ("apps", "Deployment") => self.deployment(),
            ("apps", "StatefulSet") => self.stateful_set(),
            ("apps", "DaemonSet") => self.daemon_set(),
            ("apps", "ReplicaSet") | ("", "ReplicationController") => self.rolled_out(
                self.replicas(),
                &["replicas", "readyReplicas", "availableReplicas"],
                self.condition("ReplicaFailure", "True").is_none(),
            ),
            ("batch", "Job") => self.condition("Failed", "True").map_or_else(
                || {
                    ready_if(
                        self.condition("Complete", "True").is_some(),
                        "it has not completed",
                    )
                },
                failed,
            ),
            ("", "Pod") => self.pod(),
            ("", "PersistentVolumeClaim") => {
                ready_if(self.status["phase"] == "Bound", "it is not bound")
            }
            ("", "Service") => ready_if(
                self.object["spec"]["type"] != "LoadBalancer"
                    || self.object["spec"]["clusterIP"].is_string(),
                "it has no address",
            ),
            ("apiextensions.k8s.io", _) => self.condition("NamesAccepted", "False").map_or_else(
                || {
                    ready_if(
                        self.condition("Established", "True").is_some(),
                        "it is not established",
                    )
                },
                failed,
            ),
            _ if is_built_in(group) => ChildReadiness::Ready,
            _ => self.custom(),
        }
    }

    fn deployment(&self) -> ChildReadiness {
        let stalled = self.condition("Progressing", "False");
        if let Some(stalled) = stalled.filter(|it| it["reason"] == "ProgressDeadlineExceeded") {
            return failed(stalled);
        }
        let is_healthy = stalled.is_none() && self.condition("Available", "False").is_none();
        self.rolled_out(
            self.replicas(),
            &[
                "replicas",
                "updatedReplicas",
                "readyReplicas",
                "availableReplicas",
            ],
            is_healthy,
        )
    }

    fn stateful_set(&self) -> ChildReadiness {
        let strategy = &self.object["spec"]["updateStrategy"];
        let held_back = match strategy["rollingUpdate"]["partition"].as_i64() {
            _ if strategy["type"] == "OnDelete" => self.replicas(),
            partition => partition.unwrap_or_default(),
        };
        let has_one_revision = self.status["currentRevision"] == self.status["updateRevision"];
        let updated = self.count("updatedReplicas").max(if has_one_revision {
            self.count("currentReplicas")
        } else {
            0
        });
        let is_available = self.status["availableReplicas"]
            .as_i64()
            .is_none_or(|it| it == self.replicas());
        self.rolled_out(
            self.replicas(),
            &["replicas", "readyReplicas"],
            is_available && updated >= self.replicas().saturating_sub(held_back),
        )
    }

    fn daemon_set(&self) -> ChildReadiness {
        let wanted = self.count("desiredNumberScheduled");
        let is_updated = self.object["spec"]["updateStrategy"]["type"] == "OnDelete"
            || self.count("updatedNumberScheduled") == wanted;
        self.rolled_out(
            wanted,
            &["numberReady", "numberAvailable"],
            is_updated && self.status["desiredNumberScheduled"].is_i64(),
        )
    }

    fn pod(&self) -> ChildReadiness {
        let lists =
            ["initContainerStatuses", "containerStatuses"].map(|it| self.status[it].as_array());
        let mut containers = lists.into_iter().flatten().flatten();
        match self.status["phase"].as_str() {
            Some("Succeeded") => ChildReadiness::Ready,
            Some("Failed") => {
                ChildReadiness::Failed(self.status["reason"].as_str().unwrap_or("PodFailed").into())
            }
            _ if containers.any(|it| it["state"]["waiting"]["reason"] == "CrashLoopBackOff") => {
                ChildReadiness::Failed("CrashLoopBackOff".into())
            }
            _ => ready_if(
                self.condition("Ready", "True").is_some(),
                "its condition Ready is not True",
            ),
        }
    }

    fn custom(&self) -> ChildReadiness {
        if self.status.is_null() {
            return ChildReadiness::NoStatus;
        }
        let failures = [
            ("Stalled", "True"),
            ("Failed", "True"),
            ("Succeeded", "False"),
        ];
        if let Some(failure) = failures
            .into_iter()
            .find_map(|(type_, status)| self.condition(type_, status))
        {
            return failed(failure);
        }
        if self.condition("Reconciling", "True").is_some() {
            return ChildReadiness::Waiting("its condition Reconciling is True".into());
        }
        let has_ready = self.conditions().any(|it| it["type"] == "Ready");
        let types = if has_ready {
            &["Ready"][..]
        } else {
            &CONVENTIONAL
        };
        let mut deciding = self
            .conditions()
            .filter(|it| types.iter().any(|type_| it["type"] == *type_))
            .peekable();
        if deciding.peek().is_none() {
            return ChildReadiness::Waiting(NO_RULE.into());
        }
        match deciding.find(|it| it["status"] != "True" || !self.is_current(it)) {
            None => ChildReadiness::Ready,
            Some(stale) if stale["status"] == "True" => ChildReadiness::Waiting(UNSEEN.into()),
            Some(other) => ChildReadiness::Waiting(format!(
                "its condition {} is not True",
                other["type"].as_str().unwrap_or_default()
            )),
        }
    }

    fn rolled_out(&self, wanted: i64, counts: &[&str], is_healthy: bool) -> ChildReadiness {
        ready_if(
            is_healthy && counts.iter().all(|it| self.count(it) == wanted),
            "not all its pods are up to date and available",
        )
    }

    fn replicas(&self) -> i64 {
        self.object["spec"]["replicas"].as_i64().unwrap_or(1)
    }

    fn count(&self, field: &str) -> i64 {
        self.status[field].as_i64().unwrap_or_default()
    }

    /// The Gateway API gives a route or a policy one list of conditions for each gateway.
    fn conditions(&self) -> impl Iterator<Item = &'a Value> + use<'a> {
        let status = self.status;
        let of_gateways = ["parents", "ancestors"]
            .into_iter()
            .filter_map(move |it| status[it].as_array())
            .flatten();
        of_gateways
            .chain([status])
            .filter_map(|it| it["conditions"].as_array())
            .flatten()
    }

    fn condition(&self, type_: &str, status: &str) -> Option<&'a Value> {
        self.conditions()
            .find(|it| it["type"] == type_ && it["status"] == status && self.is_current(it))
    }

    fn is_current(&self, condition: &Value) -> bool {
        let observed = condition["observedGeneration"].as_i64();
        observed.is_none() || observed >= self.object["metadata"]["generation"].as_i64()
    }
}

#[cfg(test)]
mod tests;
