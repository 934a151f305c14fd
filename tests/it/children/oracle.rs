//! The API server judges `Children` over generated edits.
//!
//! For each leaf of each object, someone edits the child, or the desired object changes. After the passes, a
//! dry run of a forced apply must change nothing, the UID must be the same, and one more pass must send no write.
//! `MANIFESTS=folder` runs it on the objects in another folder, and `SEED=n` picks other edits.

use std::{collections::BTreeMap, path::PathBuf};

use kube::{
    Api,
    api::{DynamicObject, Patch, PatchParams, PostParams},
    discovery::{Scope, pinned_kind},
};
use kube_steady::testing::ControlPlane;
use support::unique;

use super::*;

/// Of an object with more leaves than this, as a CRD has, a sample is edited.
const MAX_LEAVES: usize = 400;
const NO_EDIT: &str = "the server takes no edit of it";

#[derive(Clone, CustomResource, Debug, Deserialize, Serialize)]
#[kube(
    group = "children.test",
    version = "v1",
    kind = "Root",
    schema = "disabled"
)]
struct RootSpec {}

#[derive(Clone, Copy, Debug)]
enum Edit {
    Patch,
    Update,
    Apply,
    Removal,
    DesiredChange,
    DesiredRemoval,
}

/// One object under test.
struct Subject {
    api: Api<DynamicObject>,
    roots: Api<Root>,
    barrier: Barrier,
    children: Children<Root>,
    faults: Faults,
    parent: Root,
    desired: Value,
    name: String,
}

/// What came of one edit. The text of an exception says what is wrong.
type Outcome = Result<&'static str, String>;

fn leaves(value: &Value, pointer: String, found: &mut Vec<String>) {
    let entries: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields
            .iter()
            .map(|(name, it)| (name.replace('~', "~0").replace('/', "~1"), it))
            .collect(),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .map(|(at, it)| (at.to_string(), it))
            .collect(),
        _ => Vec::new(),
    };
    if entries.is_empty()
        && !value.is_null()
        && ![
            "/apiVersion",
            "/kind",
            "/metadata/name",
            "/metadata/namespace",
        ]
        .contains(&&*pointer)
    {
        found.push(pointer.clone());
    }
    entries
        .into_iter()
        .for_each(|(step, it)| leaves(it, format!("{pointer}/{step}"), found));
}

/// Other values for a leaf. The server refuses most of them, and the first that it takes is used.
fn other_values(value: &Value) -> Vec<Value> {
    let rule = json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]});
    let words = [
        "Always",
        "IfNotPresent",
        "UDP",
        "TCP",
        "Recreate",
        "RollingUpdate",
        "OnDelete",
        "NodePort",
        "ClusterIP",
        "Egress",
        "Exists",
        "NoExecute",
        "Ignore",
        "Fail",
        "Exact",
        "HTTP",
        "HTTPS",
        "OnFailure",
        "metadata.uid",
        "2",
        "MQ==",
    ];
    let others = match value {
        Value::Bool(flag) => vec![json!(!flag)],
        Value::Number(number) => [1, -1]
            .map(|step| json!(number.as_i64().unwrap_or_default() + step))
            .into(),
        Value::String(text) => [format!("{text}x"), format!("1{text}")]
            .into_iter()
            .chain(words.map(String::from))
            .map(Value::from)
            .collect(),
        Value::Array(_) => vec![json!(["x"]), json!([rule]), json!([{}])],
        _ => vec![json!({"matchLabels": {"a": "b"}})],
    };
    others.into_iter().filter(|it| it != value).collect()
}

/// `object` with `value` at `pointer`, or without that leaf.
fn edited(object: &Value, pointer: &str, value: Option<&Value>) -> Option<Value> {
    let mut object = object.clone();
    let pointer = json_patch::jsonptr::Pointer::parse(pointer).unwrap();
    match value {
        Some(value) => drop(pointer.assign(&mut object, value.clone()).ok()?),
        None => drop(pointer.delete(&mut object)?),
    }
    Some(object)
}

/// What an object says, without what changes by itself.
fn content(object: &impl Serialize) -> Value {
    let mut json = json!(object);
    let meta = json["metadata"].take();
    json["metadata"] = json!({"labels": meta["labels"], "annotations": meta["annotations"]});
    json["status"].take();
    if let Some(annotations) = json["metadata"]["annotations"].as_object_mut() {
        annotations.retain(|name, _| {
            !["kube-steady/", "deployment.kubernetes.io/", "deprecated."]
                .iter()
                .any(|it| name.starts_with(it))
        });
        if annotations.is_empty() {
            json["metadata"]["annotations"].take();
        }
    }
    json
}

impl Subject {
    async fn new(plane: &'static ControlPlane, mut desired: Value) -> Result<Self, String> {
        let cluster = Cluster::on(plane).await;
        let object: DynamicObject = serde_json::from_value(desired.clone()).unwrap();
        let (resource, capabilities) = pinned_kind(
            &cluster.client,
            &object.types.clone().unwrap().try_into().unwrap(),
        )
        .await
        .map_err(|it| it.to_string())?;
        let (faults, client) = cluster.faulty();
        let barrier = Barrier::new(client);
        let api = match capabilities.scope {
            Scope::Cluster => Api::all_with(barrier.client(), &resource),
            Scope::Namespaced => {
                desired["metadata"]["namespace"] = cluster.ns.clone().into();
                Api::namespaced_with(barrier.client(), &cluster.ns, &resource)
            }
        };
        let children = Children::builder(barrier.client(), unique("oracle"))
            .namespaces([&cluster.ns])
            .kind_with(Kind::dynamic(&resource, capabilities.scope))
            .start();
        let mut subject = Self {
            api,
            roots: Api::all(cluster.client.clone()),
            barrier,
            children,
            faults,
            parent: Root::new("", RootSpec {}),
            desired,
            name: object.name_any(),
        };
        subject.reset().await?;
        Ok(subject)
    }

    async fn remove(&self) {
        eventually("the child is gone", async || {
            self.api.delete(&self.name, &Default::default()).await.ok();
            self.api
                .patch(
                    &self.name,
                    &Default::default(),
                    &Patch::Merge(json!({"metadata": {"finalizers": null}})),
                )
                .await
                .is_err()
        })
        .await;
    }

    /// Begins again with a new parent and a new child.
    async fn reset(&mut self) -> Result<(), String> {
        if self.parent.uid().is_some() {
            self.remove().await;
        }
        self.parent = self
            .roots
            .create(
                &Default::default(),
                &Root::new(&unique("root"), RootSpec {}),
            )
            .await
            .unwrap();
        self.converge(&self.desired).await.map(drop)
    }

    /// Runs passes until one sends no write.
    async fn converge(&self, desired: &Value) -> Result<Report, String> {
        let mut last = String::new();
        for _ in 0..8 {
            self.barrier.caught_up().await.unwrap();
            self.faults.clear();
            let child: DynamicObject = serde_json::from_value(desired.clone()).unwrap();
            match self
                .barrier
                .scope(self.children.reconcile(&self.parent, one(child)))
                .await
            {
                Ok(report) if self.faults.writes().is_empty() => return Ok(report),
                Ok(report) => last = format!("it does not come to rest: {report}"),
                Err(error) => last = error.message().into(),
            }
        }
        Err(last)
    }

    /// The live object, if a forced apply of `desired` would not change it.
    async fn judge(&self, desired: &Value) -> Result<Value, String> {
        let mut desired = desired.clone();
        if desired.get("aggregationRule").is_some() {
            desired.as_object_mut().unwrap().remove("rules");
        }
        let applied = self
            .api
            .patch(
                &self.name,
                &PatchParams::apply("oracle").force().dry_run(),
                &Patch::Apply(desired),
            )
            .await
            .map_err(|it| it.to_string())?;
        let live = content(&self.api.get(&self.name).await.unwrap());
        let difference = json_patch::diff(&live, &content(&applied));
        if difference.is_empty() {
            Ok(live)
        } else {
            Err(format!("it differs by {difference}"))
        }
    }

    /// Whether the server has taken an outside edit that changes the child.
    async fn edit_child(&self, edit: Edit, pointer: &str, value: Option<&Value>) -> bool {
        let live = json!(self.api.get(&self.name).await.unwrap());
        let Some(mut next) = edited(&live, pointer, value) else {
            return false;
        };
        next["metadata"]["resourceVersion"].take();
        let stored = match edit {
            Edit::Update => {
                next["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
                let Ok(next) = serde_json::from_value(next) else {
                    return false;
                };
                self.api
                    .replace(&self.name, &PostParams::default(), &next)
                    .await
            }
            Edit::Apply => {
                self.api
                    .patch(
                        &self.name,
                        &PatchParams::apply("someone").force(),
                        &Patch::Apply(edited(&self.desired, pointer, value)),
                    )
                    .await
            }
            _ => {
                let mut patch = json_patch::diff(&live, &next);
                patch
                    .0
                    .retain(|it| it.path() != "/metadata/resourceVersion");
                self.api
                    .patch(&self.name, &Default::default(), &Patch::Json::<()>(patch))
                    .await
            }
        };
        let has_changed = stored.is_ok_and(|it| content(&it) != content(&live));
        if matches!(edit, Edit::Apply) && !has_changed {
            // Otherwise that manager would share our fields, and rightly keep them when we drop them.
            let nothing = json!({"apiVersion": live["apiVersion"], "kind": live["kind"]});
            self.api
                .patch(
                    &self.name,
                    &PatchParams::apply("someone"),
                    &Patch::Apply(nothing),
                )
                .await
                .ok();
        }
        has_changed
    }

    /// What the server would store for a new object, if it is valid.
    async fn as_new(&self, desired: &Value) -> Option<Value> {
        let mut object = desired.clone();
        let name = format!("{}x", self.name);
        object["metadata"]["name"] = name.clone().into();
        Some(content(
            &self
                .api
                .patch(
                    &name,
                    &PatchParams::apply("oracle").dry_run(),
                    &Patch::Apply(object),
                )
                .await
                .ok()?,
        ))
    }

    async fn check(&self, edit: Edit, pointer: &str) -> Outcome {
        let uid = self.api.get(&self.name).await.unwrap().uid();
        let values: Vec<Option<Value>> = match edit {
            Edit::Removal | Edit::DesiredRemoval => vec![None],
            _ => other_values(self.desired.pointer(pointer).unwrap())
                .into_iter()
                .map(Some)
                .collect(),
        };
        let mut next = None;
        for value in values {
            if matches!(edit, Edit::DesiredChange | Edit::DesiredRemoval) {
                let desired = edited(&self.desired, pointer, value.as_ref()).unwrap();
                next = self
                    .as_new(&desired)
                    .await
                    .map(|fresh| (desired, Some(fresh)));
            } else if self.edit_child(edit, pointer, value.as_ref()).await {
                next = Some((self.desired.clone(), None));
            }
            if next.is_some() {
                break;
            }
        }
        let Some((desired, fresh)) = next else {
            return Ok(NO_EDIT);
        };

        let outcome = self.converge(&desired).await;
        if !outcome
            .as_ref()
            .is_ok_and(|it| it.count(Reason::Immutable) == 0)
            && !self.can_be_replaced_by(&desired).await
        {
            return Ok("the server takes no such update");
        }
        outcome?;
        let live = self.judge(&desired).await?;
        if self.api.get(&self.name).await.unwrap().uid() != uid {
            return Err("it was replaced".into());
        }
        // The server keeps the ports and the addresses that it has allocated.
        let may_stay = ["nodePort", "clusterIP"]
            .iter()
            .any(|it| pointer.contains(it));
        match fresh.filter(|fresh| {
            matches!(edit, Edit::DesiredRemoval)
                && !may_stay
                && fresh.pointer(pointer) != live.pointer(pointer)
        }) {
            Some(fresh) => Err(format!(
                "it stays as {:?}, and a new object has {:?}; the managers are {}",
                live.pointer(pointer),
                fresh.pointer(pointer),
                json!(self.api.get(&self.name).await.unwrap().managed_fields())
            )),
            None => Ok("held"),
        }
    }

    async fn can_be_replaced_by(&self, desired: &Value) -> bool {
        let mut object: DynamicObject = serde_json::from_value(desired.clone()).unwrap();
        object.metadata.resource_version =
            self.api.get(&self.name).await.unwrap().resource_version();
        self.api
            .replace(
                &self.name,
                &PostParams {
                    dry_run: true,
                    field_manager: None,
                },
                &object,
            )
            .await
            .is_ok()
    }
}

async fn examine(
    plane: &'static ControlPlane,
    object: Value,
    random: &mut fastrand::Rng,
    counts: &mut BTreeMap<&str, usize>,
) -> Vec<String> {
    let title = format!(
        "{} {}",
        object["kind"].as_str().unwrap(),
        object["metadata"]["name"].as_str().unwrap()
    );
    let mut subject = match Subject::new(plane, object).await {
        Ok(subject) => subject,
        Err(why) => {
            println!("{title} cannot be created: {why}");
            *counts.entry("objects that cannot be created").or_default() += 1;
            return Vec::new();
        }
    };
    *counts.entry("objects").or_default() += 1;
    println!("{title}, after {counts:?}");
    let mut pointers = Vec::new();
    leaves(&subject.desired, String::new(), &mut pointers);
    random.shuffle(&mut pointers);
    // The schema of a CRD is one atomic list, and the server takes seconds over each change of it.
    pointers.truncate(if title.starts_with("CustomResourceDefinition") {
        3
    } else {
        MAX_LEAVES
    });

    let mut exceptions = Vec::new();
    let mut clean = content(&subject.api.get(&subject.name).await.unwrap());
    for (count, pointer) in (1..).zip(pointers) {
        let mut edits = [
            Edit::Patch,
            Edit::Update,
            Edit::Apply,
            Edit::Removal,
            Edit::DesiredChange,
            Edit::DesiredRemoval,
        ];
        random.shuffle(&mut edits);
        let (mut edit, mut outcome) = (edits[0], Ok(NO_EDIT));
        for next in edits {
            if outcome == Ok(NO_EDIT) {
                (edit, outcome) = (next, subject.check(next, &pointer).await);
            }
        }
        match outcome {
            Ok(outcome) => *counts.entry(outcome).or_default() += 1,
            Err(why) => exceptions.push(format!("{title}, {edit:?} of {pointer}: {why}")),
        }
        // What others have added would move the leaves, and their apply shares our fields.
        let is_clean = subject.converge(&subject.desired).await.is_ok()
            && content(&subject.api.get(&subject.name).await.unwrap()) == clean;
        if !is_clean || matches!(edit, Edit::Apply) || count % 15 == 0 {
            subject.reset().await.unwrap();
            clean = content(&subject.api.get(&subject.name).await.unwrap());
        }
    }
    if !title.starts_with("CustomResourceDefinition") {
        subject.remove().await;
    }
    exceptions
}

/// `Children` sends no null, and no annotation of kubectl's. The apply by which it is judged must do the same.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, it| !it.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

fn objects_in(folder: PathBuf) -> Vec<Value> {
    let mut files: Vec<PathBuf> = std::fs::read_dir(folder)
        .unwrap()
        .map(|it| it.unwrap().path())
        .collect();
    files.sort();
    let mut objects: Vec<Value> = files
        .iter()
        .flat_map(|file| {
            serde_saphyr::from_multiple::<Value>(&std::fs::read_to_string(file).unwrap()).unwrap()
        })
        .collect();
    objects.retain(|it| it["metadata"]["name"].is_string());
    for object in &mut objects {
        let meta = object["metadata"].as_object_mut().unwrap();
        meta.retain(|name, _| matches!(&**name, "name" | "labels" | "annotations"));
        if let Some(annotations) = meta.get_mut("annotations").and_then(Value::as_object_mut) {
            annotations
                .retain(|name, _| !name.starts_with("corpus/") && !name.starts_with("kubectl."));
        }
        drop_nulls(object);
    }
    objects.sort_by_key(|it| it["kind"] != "CustomResourceDefinition");
    objects
}

#[tokio::test]
async fn every_leaf_holds() {
    let own = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/manifests");
    let folder = std::env::var("MANIFESTS").ok();
    let plane: &'static ControlPlane = match folder {
        // A stranger's webhook or APIService could disturb the other tests.
        Some(_) => Box::leak(Box::new(ControlPlane::start_with_nodes().await.unwrap())),
        None => ControlPlane::shared_with_nodes().await.unwrap(),
    };
    plane
        .apply(&crd("children.test", "v1", "Root").replace("Namespaced", "Cluster"))
        .await
        .unwrap();
    let mut random =
        fastrand::Rng::with_seed(std::env::var("SEED").map_or(1, |it| it.parse().unwrap()));
    let (mut counts, mut exceptions) = (BTreeMap::new(), Vec::new());
    for object in objects_in(folder.as_deref().unwrap_or(own).into()) {
        exceptions.extend(
            examine(plane, object, &mut random, &mut counts)
                .await
                .into_iter()
                .inspect(|it| println!("{it}")),
        );
    }
    println!("{counts:#?}");
    assert_eq!(exceptions.len(), 0);
    assert!(
        counts["held"] > 0
            && (folder.is_some() || !counts.contains_key("objects that cannot be created"))
    );
}
