//! Which objects and keys a projector may change, and whether a call's generation is out of date.

use kube_client::ResourceExt;

use super::{
    KeySource, Projectable,
    annotation::{OWNER_LABEL, PROJECTION_ANNOTATION, ProjectionAnnotation},
    desired::ValidDesired,
    plan::ProjectedState,
};
use crate::{Error, ErrorKind, Result, internal::owners};

type KeyFilter = dyn Fn(&str) -> bool + Send + Sync;

pub(super) struct OwnershipPolicy {
    /// The operator's name, which is the value of [`OWNER_LABEL`] on its objects.
    pub operator: String,
    /// For an object without our label, says which of its keys the operator wrote earlier. With
    /// `None`, no object is adopted.
    pub adopt: Option<Box<KeyFilter>>,
}

impl OwnershipPolicy {
    /// The keys of `stored` and our annotation on it. It is an error if the projector may not
    /// change the object.
    pub(super) fn state_of<K: Projectable>(
        &self,
        stored: &K,
        desired: &ValidDesired<K>,
    ) -> Result<ProjectedState> {
        check_controller(stored, desired)?;
        let source = &desired.source;
        let adopted_keys = self.check_label(stored, source)?;

        let content = stored.content()?;
        let mut annotation = ProjectionAnnotation::default();
        if let Some(text) = stored.annotations().get(PROJECTION_ANNOTATION) {
            annotation = ProjectionAnnotation::parse(text).map_err(|why| {
                Error::invalid(format!(
                    "cannot read the annotation {PROJECTION_ANNOTATION} of {source}: {why}; if \
                     you remove the annotation, every key is kept"
                ))
            })?;
        } else if let Some(wrote) = adopted_keys {
            annotation.keys = content.keys().filter(|key| wrote(key)).cloned().collect();
        }
        Ok(ProjectedState {
            content,
            annotation,
        })
    }

    /// `Ok(None)` if the object has our label. `Ok(Some(_))` if the object may be adopted, with the
    /// filter for the keys to adopt.
    fn check_label(
        &self,
        stored: &impl Projectable,
        source: &KeySource,
    ) -> Result<Option<&KeyFilter>> {
        let operator = &self.operator;
        let why = match (stored.labels().get(OWNER_LABEL), &self.adopt) {
            (Some(label), _) if label == operator => return Ok(None),
            (None, Some(wrote)) => return Ok(Some(&**wrote)),
            (Some(other), _) => format!("it belongs to the projector of {other:?}"),
            (None, None) => format!(
                "it lacks the label {OWNER_LABEL}={operator}; if this operator wrote it, opt in \
                 with adopt()"
            ),
        };
        Err(left_alone(ErrorKind::NotOwned, source, &why))
    }
}

/// `Ok` if the object has the desired controller, or none.
fn check_controller<K: Projectable>(stored: &K, desired: &ValidDesired<K>) -> Result<()> {
    let Some(controller) = owners::controller_of(stored.meta()) else {
        return Ok(());
    };
    if desired
        .controller()
        .is_some_and(|ours| owners::is_same_owner(ours, controller))
    {
        return Ok(());
    }
    let why = format!(
        "its controller is {} {:?} with UID {}",
        controller.kind, controller.name, controller.uid
    );
    Err(left_alone(ErrorKind::NotOwned, &desired.source, &why))
}

/// Records the desired controller and generation, unless a newer generation has been reconciled.
pub(super) fn record_generation<K: Projectable>(
    annotation: &mut ProjectionAnnotation,
    desired: &ValidDesired<K>,
) -> Result<()> {
    let controller = desired.controller().map(|it| it.uid.clone());
    // A call with no controller and no generation cannot be ordered against other calls. It leaves
    // the stored values in place for the calls that can.
    if controller.is_none() && desired.generation.is_none() {
        return Ok(());
    }
    // Each controller counts its own generations.
    if annotation.controller != controller {
        annotation.controller = controller;
        annotation.generation = None;
    }
    let Some(generation) = desired.generation else {
        return Ok(());
    };
    if let Some(newest) = annotation.generation
        && newest > generation
    {
        let why = format!("generation {generation} is older than {newest}, which is stored");
        return Err(left_alone(ErrorKind::Conflict, &desired.source, &why));
    }
    annotation.generation = Some(generation);
    Ok(())
}

fn left_alone(kind: ErrorKind, source: &KeySource, why: &str) -> Error {
    Error::new(kind, format!("left {source} alone: {why}"))
}
