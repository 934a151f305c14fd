//! How a test says what a pod does.

use k8s_openapi::api::core::v1::Pod;
use kube_client::{Client, api::Patch};
use serde_json::{Value, json};

use super::{api, pod, status};
use crate::{
    Error, Result,
    testing::{failed_to, items, wait_for, yaml::text},
};

/// What a pod does on a control plane [with nodes](crate::testing::ControlPlane::start_with_nodes).
///
/// The first of these that applies decides:
///
/// 1. The pod's annotation `kube-steady.test/behavior`, with a value such as `never-ready`.
///    [`set_pod_behavior`](crate::testing::ControlPlane::set_pod_behavior) sets it on a pod that
///    exists.
/// 2. A container's [`image`](Self::image), such as `kube-steady.test/never-ready`, with any tag.
/// 3. The pod's `restartPolicy`: [`Run`](Self::Run) under `Always`, and otherwise
///    [`Succeed`](Self::Succeed).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PodBehavior {
    /// `run`: the pod is Running and Ready until it is deleted, even if it is a Job's.
    Run,
    /// `never-ready`: the pod is Running, and not Ready.
    NeverReady,
    /// `succeed`: the containers exit with 0, and the pod is Succeeded. Under `restartPolicy:
    /// Always` it is in `CrashLoopBackOff` instead.
    Succeed,
    /// `fail`: the containers exit with 1. Under `restartPolicy: Never` the pod is Failed.
    /// Otherwise it is in `CrashLoopBackOff`, with 100 restarts, which exceeds a Job's usual
    /// `backoffLimit`.
    Fail,
    /// `evict`: the pod is Failed with the reason `Evicted`, as when its node runs out of memory.
    /// In a template this evicts every replacement too, about once a second.
    Evict,
}

const ANNOTATION: &str = "kube-steady.test/behavior";
const REGISTRY: &str = "kube-steady.test/";

impl PodBehavior {
    const ALL: [Self; 5] = [
        Self::Run,
        Self::NeverReady,
        Self::Succeed,
        Self::Fail,
        Self::Evict,
    ];

    /// The image that gives a pod this behavior, such as `kube-steady.test/fail`.
    pub fn image(self) -> String {
        format!("{REGISTRY}{}", self.name())
    }

    fn name(self) -> &'static str {
        match self {
            Self::Run => "run",
            Self::NeverReady => "never-ready",
            Self::Succeed => "succeed",
            Self::Fail => "fail",
            Self::Evict => "evict",
        }
    }

    /// The behavior of a pod, or a message if the pod names one that does not exist.
    pub(super) fn of(pod: &Value) -> Result<Self, String> {
        let by_image = || {
            let spec = &pod["spec"];
            let containers = items(&spec["containers"]).iter();
            let mut containers = containers.chain(items(&spec["initContainers"]));
            let rest = containers.find_map(|it| text(&it["image"]).strip_prefix(REGISTRY))?;
            rest.split([':', '@']).next()
        };
        let by_annotation = pod["metadata"]["annotations"][ANNOTATION].as_str();
        let Some(name) = by_annotation.or_else(by_image) else {
            let runs_for_ever = pod["spec"]["restartPolicy"] == "Always";
            return Ok(if runs_for_ever {
                Self::Run
            } else {
                Self::Succeed
            });
        };
        let known = Self::ALL.into_iter().find(|it| it.name() == name);
        known.ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            format!("{name:?} is not a pod behavior; use one of {names}")
        })
    }

    /// Annotates a pod, and waits until the stand-in has nothing left to do for it.
    pub(in crate::testing) async fn set(
        self,
        client: &Client,
        namespace: &str,
        name: &str,
    ) -> Result<()> {
        let pods = api::of::<Pod>(client, namespace);
        let what = format!("set the behavior of the pod {namespace}/{name}");
        let patch = Patch::Merge(json!({"metadata": {"annotations": {ANNOTATION: self.name()}}}));
        let annotated = pods.patch(name, &Default::default(), &patch).await;
        let annotated = json!(annotated.map_err(failed_to(&what))?);
        if status::has_ended(&annotated) {
            return Err(Error::invalid(format!(
                "cannot {what}: it has already ended; give it the image {} to keep it running",
                Self::Run.image()
            )));
        }
        let is_settled = || async {
            match api::get(&pods, name).await? {
                Some(now) if now["metadata"]["uid"] == annotated["metadata"]["uid"] => {
                    Ok(pod::plan(client, &now).await?.is_none())
                }
                // The pod's controller may delete it as soon as it has failed.
                _ => kube_client::Result::<_>::Ok(true),
            }
        };
        let attempt = || async { Ok(is_settled().await.map_err(failed_to(&what))?.then_some(())) };
        wait_for("a pod to show its new behavior", attempt).await
    }
}
