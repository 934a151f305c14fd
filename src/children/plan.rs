//! Decides what becomes of one object. Nothing in here sends a request.

use std::{borrow::Cow, cmp::Reverse, sync::Arc};

use serde_json::{Value, json};

use super::{
    annotation::{CHILD_ANNOTATION, ParsedAnnotation},
    desired::{Body, DesiredChild, Parent},
    drift::{self, Difference, DriftCheck},
    existing::{ChildNeed, Content, Existing},
    fields,
    holders::Holders,
    kind::Kind,
    ready::{self, ChildHealth, ChildReadiness},
    record,
};
use crate::{
    Result,
    internal::{annotations, barrier::Version, kinds, yielded::carry_over},
};

/// Who owns an object that exists.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Ownership {
    /// The parent controls the object, and the object has our label.
    Ours,
    /// The parent controls the object, and no operator has labelled it.
    Unlabelled,
    /// The object has our label and annotation, and no controller.
    Orphaned,
    /// The object has no controller, and lacks our label or annotation.
    Ownerless,
    /// We may not change the object, for this reason.
    Foreign(String),
}

pub(super) fn ownership(child: &Existing, parent: &Parent<'_>) -> Ownership {
    let ours = &parent.reference;
    if let Some(controller) = child.controller.as_ref().filter(|it| it.uid != ours.uid) {
        let has_same_name = controller.kind == ours.kind && controller.name == ours.name;
        let former = if has_same_name {
            ", of a former UID"
        } else {
            ""
        };
        return Ownership::Foreign(format!(
            "it is controlled by {} {:?}{former}",
            controller.kind, controller.name
        ));
    }
    match (
        &child.controller,
        child.owner.as_deref(),
        &child.parsed_annotation,
    ) {
        (_, _, ParsedAnnotation::OfAnotherFormat) => {
            Ownership::Foreign(format!("its {CHILD_ANNOTATION} is of a later format"))
        }
        (None, Some(owner), ParsedAnnotation::Valid(_)) if owner == parent.owner => {
            Ownership::Orphaned
        }
        (None, _, _) => Ownership::Ownerless,
        (Some(_), Some(owner), _) if owner == parent.owner => Ownership::Ours,
        (Some(_), Some(other), _) => Ownership::Foreign(format!("{other:?} manages it")),
        (Some(_), None, _) => Ownership::Unlabelled,
    }
}

/// The reason why `child` may not be deleted, or `None` if it may be deleted.
pub(super) fn protection(kind: &Kind, child: &Existing) -> Option<String> {
    let is_irreplaceable = kind.is_secret()
        && kind.prune.is_none()
        && child.annotation().is_some_and(|it| it.digest.is_none());
    let irreplaceable = || {
        is_irreplaceable
            .then(|| "it was create-only, so its content could not be made again".into())
    };
    annotations::protection(child.keep.as_deref(), kind.may_prune()).or_else(irreplaceable)
}

/// What the child needs, if its metadata alone can tell. Returns `None` if its content must be compared.
pub(super) fn need_by_metadata(
    desired: &DesiredChild<'_>,
    child: &Existing,
    parent: &Parent<'_>,
) -> Option<ChildNeed> {
    // Anyone who can create an object can give it our labels. Forged content could survive in a create-only or
    // protected child, so adopting such a child needs `Kind::adopt`.
    let needs_consent = || desired.is_create_only() || protection(desired.kind, child).is_some();
    let is_labelled = match ownership(child, parent) {
        Ownership::Foreign(why) => return Some(ChildNeed::Blocked(why)),
        Ownership::Ownerless if !desired.kind.may_adopt => return Some(no_controller()),
        Ownership::Orphaned if !desired.kind.may_adopt && needs_consent() => {
            return Some(no_controller());
        }
        _ if child.is_terminating => return Some(ChildNeed::Gone),
        Ownership::Ours => child.parent_uid.as_deref() == Some(parent.uid()),
        Ownership::Orphaned if !desired.is_create_only() => return Some(ChildNeed::Apply),
        Ownership::Orphaned | Ownership::Ownerless | Ownership::Unlabelled => false,
    };
    match (is_labelled, desired.is_create_only()) {
        (true, true) => {
            let has_annotation = child.annotation().is_some_and(|it| {
                it.digest.is_none() && (it.run.is_some() || desired.run.is_none())
            });
            (!has_annotation).then_some(ChildNeed::Metadata)
        }
        (true, false) => None,
        (false, true) => Some(ChildNeed::Metadata),
        // Little of a pod can change, so a replica that is taken over is taken as it is.
        (false, false) if desired.count.is_some() => Some(ChildNeed::Metadata),
        (false, false) => Some(ChildNeed::Apply),
    }
}

fn no_controller() -> ChildNeed {
    ChildNeed::Blocked("it has no controller, and adoption is off for its kind".into())
}

/// The merge patch that moves the child's owner reference, and our entry in its `managedFields`, to the API versions
/// that we use now. An apply does both by itself, so this patch is for the children that are not applied.
pub(super) fn version_patch(
    kind: &Kind,
    child: &Existing,
    content: &Content,
    parent: &Parent<'_>,
) -> Option<Value> {
    let mut meta = serde_json::Map::new();
    if child
        .controller
        .as_ref()
        .is_none_or(|it| it.api_version != parent.reference.api_version)
    {
        let references = content.json["metadata"]["ownerReferences"]
            .as_array()
            .into_iter()
            .flatten();
        let others = references.filter(|it| it["uid"] != parent.uid()).cloned();
        meta.insert(
            "ownerReferences".into(),
            others.chain([json!(parent.reference)]).collect(),
        );
    }
    let holders = Holders {
        entries: &content.managers,
        manager: parent.owner,
        parent_uid: parent.uid(),
        is_replica: false,
    };
    if let Some(entries) = holders.at_version(&kind.endpoint.api_version()) {
        meta.insert("managedFields".into(), entries.into());
    }
    (!meta.is_empty()).then(|| json!({"metadata": meta}))
}

/// A desired child, and the existing object that it is compared with.
pub(super) struct Pair<'a> {
    pub desired: &'a DesiredChild<'a>,
    pub body: &'a Body,
    pub child: &'a Existing,
    pub content: Cow<'a, Content>,
    pub parent: &'a Parent<'a>,
}

impl<'a> Pair<'a> {
    pub(super) fn new(
        desired: &'a DesiredChild<'a>,
        child: &'a Existing,
        parent: &'a Parent<'a>,
    ) -> Result<Self> {
        let content = child.content()?;
        child
            .health
            .get_or_init(|| ready::health(&desired.kind.endpoint, &content.json));
        Ok(Self {
            desired,
            body: desired.body(parent)?,
            child,
            content,
            parent,
        })
    }

    pub(super) fn holders(&self) -> Holders<'_> {
        Holders {
            entries: &self.content.managers,
            manager: self.parent.owner,
            parent_uid: self.parent.uid(),
            is_replica: self.desired.count.is_some(),
        }
    }

    /// The set of the fields that we last wrote. After a restore from a backup has cleared `managedFields`, the set
    /// comes from the record in our annotation.
    pub(super) fn our_fields(&self) -> Option<Cow<'_, Value>> {
        let recorded = || {
            record::fields_of(
                self.child.annotation()?.fields.as_ref()?,
                &self.content.json,
            )
        };
        self.holders()
            .ours()
            .map(Cow::Borrowed)
            .or_else(|| recorded().map(Cow::Owned))
    }

    /// Whether the desired object differs from the object that we last wrote.
    pub(super) fn is_outdated(&self) -> bool {
        self.child.annotation().map(|it| &it.digest) != Some(&self.body.digest)
    }

    pub(super) fn differences(&self) -> Vec<Difference> {
        let (desired, live) = (&self.body.managed, &self.content.json);
        let holders = self.holders();
        let drops_zeros = kinds::is_built_in(&self.desired.kind.endpoint.group);
        let comparison = DriftCheck {
            others: holders.others(),
            was_applied: holders.applied().is_some(),
            drops_zeros,
        };
        let mut found = match holders.ours() {
            // A replica that was taken over is taken as it is.
            None if holders.is_replica && holders.has_other_creator() => Vec::new(),
            ours => comparison.differences(ours.unwrap_or(&Value::Null), desired, live),
        };
        if self.is_outdated() {
            found.push(Difference {
                path: ".metadata.annotations".into(),
                live: live["metadata"]["annotations"][CHILD_ANNOTATION].clone(),
            });
        }
        // The digest has only the keys of a Secret.
        if self.desired.kind.is_secret()
            && desired
                .get("data")
                .is_some_and(|it| !drift::contains(&live["data"], it, true))
        {
            found.push(Difference {
                path: ".data".into(),
                live: live["data"].clone(),
            });
        }
        found
    }

    /// Whether the live Service is headless although `clusterIP: None` has been removed from the desired object.
    pub(super) fn is_no_longer_headless(&self) -> bool {
        let was_ours = || {
            self.our_fields().is_some_and(|ours| {
                fields::field(&ours, "spec")
                    .and_then(|it| fields::field(it, "clusterIP"))
                    .is_some()
            })
        };
        let desired = &self.body.initial()["spec"];
        self.desired.kind.endpoint.is("", "Service")
            && self.content.json["spec"]["clusterIP"] == "None"
            && desired["clusterIP"].is_null()
            && desired["clusterIPs"].is_null()
            && desired["type"] != "ExternalName"
            && !self
                .body
                .yielded
                .paths()
                .any(|it| it == ["spec", "clusterIP"])
            && was_ours()
    }

    /// The keys of a ConfigMap or Secret that an apply of the desired object would remove.
    pub(super) fn dropped_keys(&self) -> Vec<&str> {
        let mut keys = self
            .desired
            .kind
            .endpoint
            .dropped_keys(&self.content.json, &self.body.managed);
        if !keys.is_empty() {
            let ours = self.our_fields().unwrap_or_default();
            let is_yielded = |map: &str, key: &str| {
                self.body
                    .yielded
                    .paths()
                    .any(|path| path == [map] || path == [map, key])
            };
            keys.retain(|key| {
                KEY_MAPS.iter().any(|map| {
                    !is_yielded(map, key)
                        && fields::field(&ours, map)
                            .and_then(|it| fields::field(it, key))
                            .is_some()
                })
            });
        }
        keys
    }

    /// What an apply sends. The keys in `kept` keep their live values.
    pub(super) fn update(&self, kept: &[&str]) -> Value {
        let live = &self.content.json;
        let ours = self.our_fields().unwrap_or_default();
        let mut body = self.body.managed.clone();
        for path in self
            .body
            .yielded
            .paths()
            .filter(|path| fields::must_send(path, &ours, &self.body.managed))
        {
            carry_over(live, &mut body, path);
        }
        for (map, key) in KEY_MAPS
            .iter()
            .flat_map(|map| kept.iter().map(move |key| (map, key)))
        {
            carry_over(live, &mut body, &[map.to_string(), key.to_string()]);
        }
        if !kept.is_empty()
            && let Some(fields) = body.as_object_mut()
        {
            // If the object became immutable now, the kept keys could never be removed.
            fields.remove("immutable");
        }
        self.clear_service_account(&ours, &mut body);
        body["metadata"]["name"] = self.child.name.clone().into();
        body
    }

    /// The server fills in `serviceAccountName` from the deprecated `serviceAccount`, and the other way round. So
    /// the account leaves a template only if both are set to nothing.
    fn clear_service_account(&self, ours: &Value, body: &mut Value) {
        const NAMES: [&str; 2] = ["serviceAccountName", "serviceAccount"];
        let endpoint = &self.desired.kind.endpoint;
        let Some(pointer) = kinds::pod_template(&endpoint.group, &endpoint.kind) else {
            return;
        };
        let ours = pointer.split('/').skip(1).try_fold(ours, fields::field);
        let was_ours = NAMES
            .iter()
            .any(|name| ours.and_then(|it| fields::field(it, name)).is_some());
        let is_set = self
            .content
            .json
            .pointer(pointer)
            .is_some_and(|it| it[NAMES[0]].is_string());
        let Some(Value::Object(spec)) = body.pointer_mut(pointer).filter(|_| is_set) else {
            return;
        };
        let desired: Vec<&Value> = NAMES.iter().filter_map(|name| spec.get(*name)).collect();
        match desired[..] {
            [] if !was_ours => {}
            // The newer field wins over the deprecated one, so a name that is given only there would have no effect.
            [name] if !spec.contains_key(NAMES[0]) && *name != "" => {
                drop(spec.insert(NAMES[0].into(), name.clone()))
            }
            _ if desired.iter().all(|it| *it == "") => {
                spec.extend(NAMES.map(|name| (name.into(), "".into())))
            }
            _ => {}
        }
    }
}

const KEY_MAPS: [&str; 2] = ["data", "binaryData"];

pub(super) fn health<'a>(kind: &Kind, child: &'a Existing) -> Result<&'a ChildHealth> {
    if let Some(health) = child.health.get() {
        return Ok(health);
    }
    let content = child.content()?;
    Ok(child
        .health
        .get_or_init(|| ready::health(&kind.endpoint, &content.json)))
}

/// Whether the child is ready, by the caller's `ready_when` rule or else by the default rule for its kind.
pub(super) fn verdict(desired: &DesiredChild<'_>, child: &Existing) -> Result<ChildReadiness> {
    let by_default = health(desired.kind, child)?.verdict.clone();
    let Some(is_ready) = desired
        .child
        .ready_when
        .as_ref()
        .filter(|_| !child.is_terminating)
    else {
        return Ok(by_default);
    };
    let content = child.content()?;
    Ok(match by_default {
        ChildReadiness::Waiting(why) if why == ready::UNSEEN => ChildReadiness::Waiting(why),
        _ if is_ready(&content.json) => ChildReadiness::Ready,
        ChildReadiness::Failed(why) => ChildReadiness::Failed(why),
        _ => ChildReadiness::Waiting("its ready_when rule does not hold".into()),
    })
}

/// Whether `child` is a replica of the template `desired` that the parent owns or may adopt.
pub(super) fn is_replica_of(
    desired: &DesiredChild<'_>,
    child: &Existing,
    parent: &Parent<'_>,
) -> bool {
    child.generate_name.as_ref() == Some(&desired.name)
        && child.namespace == desired.namespace
        && matches!(
            ownership(child, parent),
            Ownership::Ours | Ownership::Unlabelled | Ownership::Orphaned
        )
}

/// Sorts the replicas so that those to delete first come first.
pub(super) fn sort_for_removal(desired: &DesiredChild<'_>, replicas: &mut [Arc<Existing>]) {
    replicas.sort_by_cached_key(|child| {
        // A creation time has only seconds, and the version is the best guess within one.
        let age = Reverse((child.created.clone(), Version::parse(&child.version)));
        let state = match verdict(desired, child) {
            Ok(ChildReadiness::Ready) => 2,
            Ok(ChildReadiness::Failed(_)) => 0,
            _ => 1,
        };
        let progress = health(desired.kind, child).map(|it| it.progress).ok();
        (
            protection(desired.kind, child).is_some(),
            child.controller.is_none(),
            state,
            progress,
            age,
        )
    });
}
