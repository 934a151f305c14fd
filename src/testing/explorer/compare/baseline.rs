//! What two clean runs agree on, and how another run departs from that.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use super::{
    aliases::{Aliases, MadeUpNames},
    diff::{self, FieldsByKey},
    fields::{self, Fields},
    snapshot::Snapshot,
};
use crate::testing::{WriteRecord, collection::Collection, history::WriteKind, object, yaml::text};

const LEGEND: &str = "(- clean, + this run)";

pub(in crate::testing::explorer) struct Baseline {
    mask: Mask,
    /// The clean state after each step.
    steps: Vec<Expected>,
}

/// How the numbers of creates and deletes in a run must relate to those of the clean runs.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::testing::explorer) enum CountRule {
    Same,
    /// The operator may have missed a step, and so have had less to do.
    NoMore,
    /// The operator may replace objects in order to undo an outside edit, or to roll back a change
    /// that it is forbidden to finish.
    Any,
}

struct Expected {
    /// The objects, and the most that either clean run created and deleted.
    view: View,
    /// For each key, the fewest objects that either clean run created.
    fewest_created: BTreeMap<String, usize>,
}

/// The fields that are left out of a comparison.
#[derive(Default)]
struct Mask {
    /// The paths that the user named, for every object.
    ignored: Vec<String>,
    /// For each key, the paths at which two clean runs differ.
    varying: HashMap<String, HashSet<String>>,
}

/// A snapshot in the terms in which runs are compared.
struct View {
    objects: FieldsByKey,
    counts: BTreeMap<String, Counts>,
}

/// What has happened under one key since the start of the run.
#[derive(Clone, Copy, Default)]
struct Counts {
    created: usize,
    deleted: usize,
    remade: usize,
}

impl Baseline {
    /// Each of `runs` has its aliases, and a snapshot for each step. This fails if the runs differ in
    /// which objects they leave. It also teaches their aliases the names that are made up.
    pub(in crate::testing::explorer) fn learn(
        mut runs: [(&mut Aliases, Vec<&Snapshot>); 2],
        ignored: &[String],
    ) -> Result<Self, String> {
        let made_up = Arc::new(MadeUpNames::learn(runs[0].0, runs[1].0));
        for (aliases, _) in &mut runs {
            aliases.made_up = made_up.clone();
        }
        let [first, second] = &runs;
        let views =
            |(aliases, snapshots): &(&mut Aliases, Vec<&Snapshot>), mask: &Mask| -> Vec<View> {
                snapshots
                    .iter()
                    .map(|it| View::new(it, aliases, mask))
                    .collect()
            };

        let mut mask = Mask {
            ignored: ignored.to_vec(),
            ..Mask::default()
        };
        for (one, other) in views(first, &mask).iter().zip(views(second, &mask)) {
            mask.add_differences(&one.objects, &other.objects);
        }

        let mut steps = Vec::new();
        for (mut one, other) in views(first, &mask).into_iter().zip(views(second, &mask)) {
            let lines = diff::objects(&one.objects, &other.objects);
            if !lines.is_empty() {
                return Err(format!(
                    "two clean runs differ after step {}; if the operator was not done yet, make \
                     the quiet period longer (- first, + second):{lines}",
                    steps.len() + 1
                ));
            }
            // What either run did with no fault is no sign of a bug that a fault brought out.
            let mut fewest_created = BTreeMap::new();
            for (key, theirs) in other.counts {
                let ours = one.counts.entry(key.clone()).or_default();
                fewest_created.insert(key, ours.created.min(theirs.created));
                ours.created = ours.created.max(theirs.created);
                ours.deleted = ours.deleted.max(theirs.deleted);
                ours.remade = ours.remade.max(theirs.remade);
            }
            steps.push(Expected {
                view: one,
                fewest_created,
            });
        }
        Ok(Self { mask, steps })
    }

    /// `Err` is damage that is done. `Some` is a difference that the operator may yet mend.
    pub(in crate::testing::explorer) fn compare(
        &self,
        step: usize,
        snapshot: &Snapshot,
        aliases: &Aliases,
        counts: CountRule,
    ) -> Result<Option<String>, String> {
        let clean = &self.steps[step - 1].view;
        let view = View::new(snapshot, aliases, &self.mask);
        let mut remade = String::new();
        let mut surplus = String::new();
        for (key, found) in &view.counts {
            let expected = clean.counts.get(key).copied().unwrap_or_default();
            let remakes = found.remade.saturating_sub(expected.remade);
            if remakes > 0 {
                remade += &format!("\n    {key}");
                remade += &format!("\n  -   made again: {}", expected.remade);
                remade += &format!("\n  +   made again: {}", found.remade);
            }
            // A remake is one delete and one create, which need not be reported twice.
            if found.created > expected.created + remakes
                || found.deleted > expected.deleted + remakes
            {
                surplus += &format!("\n    {key}");
                for (sign, it) in [('-', expected), ('+', *found)] {
                    let Counts {
                        created, deleted, ..
                    } = it;
                    surplus += &format!("\n  {sign}   created: {created}, deleted: {deleted}");
                }
            }
        }
        let mut damage = Vec::new();
        if !remade.is_empty() {
            damage.push(format!(
                "deleted, then made again as it was, by step {step} {LEGEND}:{remade}"
            ));
        }
        if !surplus.is_empty() {
            damage.push(format!(
                "more creates or deletes than in a clean run, by step {step} {LEGEND}:{surplus}"
            ));
        }
        if counts != CountRule::Any && !damage.is_empty() {
            return Err(damage.join("\n"));
        }
        let lines = diff::objects(&clean.objects, &view.objects);
        if !lines.is_empty() {
            return Ok(Some(format!(
                "the state after step {step} is not that of a clean run {LEGEND}:{lines}"
            )));
        }
        let lines = self.steps[step - 1].never_replaced(&view);
        if counts == CountRule::Same && !lines.is_empty() {
            return Ok(Some(format!(
                "fewer creates than in a clean run, by step {step} {LEGEND}:{lines}"
            )));
        }
        Ok(None)
    }
}

impl Expected {
    /// A pod that was never restarted looks just like one that was. Only the count tells.
    fn never_replaced(&self, view: &View) -> String {
        let mut lines = String::new();
        for (key, expected) in &self.fewest_created {
            let found = view.counts.get(key).map_or(0, |counts| counts.created);
            if found < *expected {
                lines += &format!("\n    {key}\n  -   created: {expected}\n  +   created: {found}");
            }
        }
        lines
    }
}

impl Mask {
    fn add_differences(&mut self, one: &FieldsByKey, other: &FieldsByKey) {
        for (key, ours) in one {
            let theirs = diff::under(other, key);
            // A difference in number is no field's fault, and must not mask them all.
            if ours.len() != theirs.len() {
                continue;
            }
            let ours = values_by_path(ours);
            let theirs = values_by_path(theirs);
            let paths: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
            for path in paths {
                if ours.get(path) != theirs.get(path) {
                    let varying = self.varying.entry(key.clone()).or_default();
                    varying.insert((*path).to_owned());
                }
            }
        }
    }

    fn apply(&self, key: &str, collection: &Collection, mut fields: Fields) -> Fields {
        let varying = self.varying.get(key);
        fields.retain(|(path, _)| {
            let is_ignored = self.ignored.iter().any(|it| fields::is_within(path, it));
            let varies = varying.is_some_and(|it| it.contains(path));
            // Who holds a Lease, and how often it has changed hands, is what a crash changes.
            let is_holder = collection.holds_leases() && fields::is_within(path, "spec");
            !is_ignored && !varies && !is_holder
        });
        fields
    }
}

fn values_by_path(objects: &[Fields]) -> BTreeMap<&str, Vec<&str>> {
    let mut values: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (path, value) in objects.iter().flatten() {
        values.entry(path).or_default().push(value);
    }
    for values in values.values_mut() {
        values.sort_unstable();
    }
    values
}

impl View {
    fn new(snapshot: &Snapshot, aliases: &Aliases, mask: &Mask) -> Self {
        let replace = aliases.replacer();
        let rewrite = |text: &str| match fields::mask_by_shape(text) {
            Some(masked) => masked.to_owned(),
            None => replace(text),
        };
        let mut objects = FieldsByKey::new();
        for object in &snapshot.objects {
            let key = aliases.key(&object.collection, object.name());
            let fields = mask.apply(&key, &object.collection, fields::of(&object.json, &rewrite));
            objects.entry(key).or_default().push(fields);
        }

        let mut histories: BTreeMap<String, Vec<&WriteRecord>> = BTreeMap::new();
        let doomed = made_for_deleted_owners(&snapshot.records);
        for record in snapshot
            .records
            .iter()
            .filter(|it| !doomed.contains(&*it.uid))
        {
            let key = aliases.key(&record.collection, &record.name);
            histories.entry(key).or_default().push(record);
        }
        let live = snapshot.objects.iter().filter(|it| !it.is_being_deleted());
        let live: HashSet<&str> = live.map(|object| object.uid()).collect();
        let mut counts = BTreeMap::new();
        for (key, records) in histories {
            let content = |record: &WriteRecord| {
                let fields = fields::of(record.object(), &rewrite);
                declared(record, mask.apply(&key, &record.collection, fields))
            };
            let uids: HashSet<&str> = records.iter().map(|it| &*it.uid).collect();
            let count = Counts {
                created: records
                    .iter()
                    .filter(|it| it.change == WriteKind::Create)
                    .count(),
                // A delete is told from the cluster, so that it counts the same whoever made it.
                deleted: uids.difference(&live).count(),
                remade: count_remade(&records, content),
            };
            counts.insert(key, count);
        }
        Self { objects, counts }
    }
}

/// The UIDs of the objects that were created after all their owners had been deleted. These are not
/// counted: any controller may see the garbage collector take a child before it sees the parent go,
/// and the collector then takes the replacement too.
fn made_for_deleted_owners(records: &[WriteRecord]) -> HashSet<&str> {
    let mut deleted = HashSet::new();
    let mut doomed = HashSet::new();
    for record in records {
        let owners = object::owners(record.object());
        match record.change {
            WriteKind::Delete => _ = deleted.insert(&*record.uid),
            WriteKind::Create
                if !owners.is_empty()
                    && owners.iter().all(|it| deleted.contains(text(&it["uid"]))) =>
            {
                doomed.insert(&*record.uid);
            }
            _ => {}
        }
    }
    doomed
}

/// What an object's author asked for, and of which owner, without what became of it afterwards.
fn declared(record: &WriteRecord, mut fields: Fields) -> Fields {
    let later = [
        "status",
        "metadata.deletionTimestamp",
        "metadata.finalizers",
    ];
    fields.retain(|(path, _)| !later.iter().any(|it| fields::is_within(path, it)));
    // An owner's UID is masked elsewhere. Here it tells apart the children of two parents with one name.
    let owners = &record.object()["metadata"]["ownerReferences"];
    fields.insert(("owners".to_owned(), owners.to_string()));
    fields
}

/// How often the operator deleted an object and, with no step in between, made it again as it was.
/// Nothing can have called for such a delete. One that is followed by a different object may be the
/// only way to change an immutable field.
fn count_remade(records: &[&WriteRecord], content: impl Fn(&WriteRecord) -> Fields) -> usize {
    let mut remade = 0;
    for step in records.chunk_by(|one, other| one.step() == other.step()) {
        let mut deleted: Vec<Fields> = Vec::new();
        let mut successors = HashSet::new();
        for record in step.iter().filter(|it| it.by_operator()) {
            if record.change == WriteKind::Delete {
                deleted.push(content(record));
                continue;
            }
            if record.change == WriteKind::Create && !deleted.is_empty() {
                successors.insert(&record.uid);
            }
            // A successor may take some updates to become what its predecessor was.
            if successors.contains(&record.uid) {
                let content = content(record);
                if let Some(index) = deleted.iter().position(|it| *it == content) {
                    deleted.swap_remove(index);
                    successors.remove(&record.uid);
                    remade += 1;
                }
            }
        }
    }
    remade
}
