//! The fourteen bugs: what the user does, and what goes wrong. A row's steps and symptom do not
//! depend on how its operator is written.

use futures::future::BoxFuture;
use kube::Client;
use kube_steady::testing::{Disruption, Steps};
use serde_json::{Value, json};

use crate::{
    database::{NAME, claim, database, stateful_set},
    steady::{carried_over, prevented},
    stock::{crash, stale, unobserved},
};

/// An operator's process. The client's default namespace is the run's.
pub type Operator = fn(Client) -> BoxFuture<'static, ()>;

pub struct Row {
    pub number: usize,
    /// The operator and its issue.
    pub bug: &'static str,
    pub pattern: Pattern,
    pub steps: fn(Steps<'_>) -> Steps<'_>,
    /// A failure counts as this bug only if its text has each of these.
    pub symptom: &'static [&'static str],
    /// The operator on stock kube-runtime.
    pub stock: Operator,
    /// The same operator on this crate.
    pub steady: Operator,
    /// Whether `steady` must pass every default disruption. Otherwise it must show the symptom.
    pub is_prevented: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Pattern {
    Stale,
    Crash,
    Unobserved,
}

impl Pattern {
    /// These are among the explorer's defaults. A stock version meets only these, to save time.
    pub fn disruptions(self) -> &'static [Disruption] {
        match self {
            Self::Stale => &[Disruption::Lag],
            Self::Crash => &[Disruption::Crash, Disruption::CrashAfter],
            Self::Unobserved => &[Disruption::Coalesce],
        }
    }
}

const REMADE: &str = "deleted, then made again";

pub static ROWS: [Row; 14] = [
    Row {
        number: 1,
        bug: "zookeeper-operator 312",
        pattern: Pattern::Stale,
        steps: |steps| made_twice(steps, &claim(0)),
        symptom: &["more creates or deletes", "persistentvolumeclaims data-0"],
        stock: stale::deletes_claims_by_name,
        steady: prevented::cleans_up_claim,
        is_prevented: true,
    },
    Row {
        number: 2,
        bug: "zookeeper-operator 314",
        pattern: Pattern::Stale,
        steps: |steps| setting(steps, "replicas", json!([2, 1, 2])),
        symptom: &[REMADE, "persistentvolumeclaims data-1"],
        stock: stale::scales_to_cached_replicas,
        steady: prevented::owns_pods_and_claims,
        is_prevented: true,
    },
    Row {
        number: 3,
        bug: "instaclustr cassandra 407",
        pattern: Pattern::Stale,
        steps: |steps| setting(slow_scale_down(steps), "replicas", json!([2])),
        symptom: &[REMADE, "persistentvolumeclaims data-1"],
        stock: stale::deletes_claim_of_terminating_pod,
        steady: prevented::owns_pods_and_claims,
        is_prevented: true,
    },
    Row {
        number: 4,
        bug: "rabbitmq 648",
        pattern: Pattern::Stale,
        steps: |steps| made_twice(steps, &stateful_set(NAME, 1, "1Gi")),
        symptom: &["more creates or deletes", "statefulsets db"],
        stock: stale::deletes_stateful_set_by_name,
        steady: prevented::cleans_up_stateful_set,
        is_prevented: true,
    },
    Row {
        number: 5,
        bug: "rabbitmq 653",
        pattern: Pattern::Stale,
        steps: |steps| setting(steps, "size", json!(["10Gi", "15Gi", "10Gi"])),
        symptom: &[REMADE, "statefulsets db"],
        stock: stale::resizes_to_cached_size,
        steady: prevented::owns_sized_stateful_set,
        is_prevented: true,
    },
    Row {
        number: 6,
        bug: "Percona XtraDB K8SPXC-725",
        pattern: Pattern::Stale,
        steps: |steps| setting(steps, "proxy", json!([true, false, true])),
        symptom: &[REMADE, "statefulsets proxy"],
        stock: stale::removes_proxy_when_cached_off,
        steady: prevented::owns_proxy,
        is_prevented: true,
    },
    Row {
        number: 7,
        bug: "casskop 321",
        pattern: Pattern::Stale,
        steps: |steps| setting(steps, "maxUnavailable", json!([1, 2, 1])),
        symptom: &[REMADE, "poddisruptionbudgets db"],
        stock: stale::replaces_budget_with_cached_limit,
        steady: prevented::owns_budget,
        is_prevented: true,
    },
    Row {
        number: 8,
        bug: "rabbitmq 782",
        pattern: Pattern::Crash,
        steps: |steps| setting(steps, "size", json!(["10Gi", "15Gi"])),
        symptom: &["+   metadata.annotations.size: \"10Gi\""],
        stock: crash::grows_claim_after_deleting_stateful_set,
        steady: prevented::owns_sized_stateful_set_and_claim,
        is_prevented: true,
    },
    Row {
        number: 9,
        bug: "Percona MongoDB K8SPSMDB-578",
        pattern: Pattern::Crash,
        steps: |steps| setting(steps, "replicas", json!([1])),
        symptom: &["- secrets tls-internal"],
        stock: crash::checks_only_the_first_secret,
        steady: prevented::owns_two_secrets,
        is_prevented: true,
    },
    Row {
        number: 10,
        bug: "nifikop 49",
        pattern: Pattern::Crash,
        steps: |steps| setting(steps, "config", json!(["old", "new"])),
        symptom: &["fewer creates", "pods node-0"],
        stock: crash::marks_out_of_sync_after_writing_config,
        steady: carried_over::marks_out_of_sync_after_writing_config,
        is_prevented: false,
    },
    Row {
        number: 11,
        bug: "casskop 370",
        pattern: Pattern::Crash,
        steps: |steps| setting(steps, "replicas", json!([2, 1])),
        symptom: &["+ persistentvolumeclaims data-1"],
        stock: crash::saves_phase_after_scaling_down,
        steady: prevented::owns_pods_and_claims,
        is_prevented: true,
    },
    Row {
        number: 12,
        bug: "instaclustr cassandra 398",
        pattern: Pattern::Unobserved,
        steps: slow_scale_down,
        symptom: &["+ persistentvolumeclaims data-1"],
        // The same code has both bugs, as the original did.
        stock: stale::deletes_claim_of_terminating_pod,
        steady: prevented::owns_pods_and_claims,
        is_prevented: true,
    },
    Row {
        number: 13,
        bug: "rabbitmq 758",
        pattern: Pattern::Unobserved,
        steps: |steps| setting(steps, "replicas", json!([1, 3, 2])),
        symptom: &["+   spec.replicas: 2"],
        stock: unobserved::never_scales_down,
        steady: carried_over::never_scales_down,
        is_prevented: false,
    },
    Row {
        number: 14,
        bug: "casskop 342",
        pattern: Pattern::Unobserved,
        steps: |steps| setting(steps, "replicas", json!([2, 1, 0])),
        symptom: &["+ pods node-1"],
        stock: unobserved::ignores_zero_replicas,
        steady: carried_over::ignores_zero_replicas,
        is_prevented: false,
    },
];

/// A step for each value of one field of the spec.
fn setting<'a>(mut steps: Steps<'a>, field: &str, values: Value) -> Steps<'a> {
    for value in values.as_array().expect("the values are an array") {
        steps = steps.apply(database(json!({field: value})).to_string());
    }
    steps
}

/// The parent is made, deleted and made again. Each time `child` comes with it, as from a backup:
/// an operator whose cache still shows the old parent would not make the new one's child itself.
fn made_twice<'a>(steps: Steps<'a>, child: &Value) -> Steps<'a> {
    let parent = database(json!({}));
    let both = format!("{parent}\n---\n{child}");
    steps.apply(&both).delete(parent.to_string()).apply(both)
}

/// Two replicas become one, and the second pod takes a step to terminate. A finalizer stands in for
/// its kubelet.
fn slow_scale_down(steps: Steps<'_>) -> Steps<'_> {
    let held_by = |finalizers: Value| {
        let metadata = json!({"name": "node-1", "finalizers": finalizers});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata}).to_string()
    };
    let steps = setting(steps, "replicas", json!([2]));
    let steps = steps.apply(held_by(json!(["example.com/kubelet"])));
    setting(steps, "replicas", json!([1])).apply(held_by(json!([])))
}
