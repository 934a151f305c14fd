//! Computes locally what an apply would store. This is for the one change that an apply cannot make: removing a field
//! that we do not hold. The result is sent as a merge patch, which the server validates like any update.

use serde_json::{Map, Value};

use super::fields::{self, is_leaf};

/// The maps that the server never adds defaults to. An entry that no manager holds was still put there by someone, and
/// must stay.
const OPEN_MAPS: [&str; 4] = ["labels", "annotations", "data", "binaryData"];

/// The field names and list indexes that lead to a value.
pub(super) type Path = Vec<String>;

pub(super) struct Merged {
    pub json: Value,
    /// The outermost values in `json` that are not desired, each followed by the items of the lists within it.
    pub foreign: Vec<Path>,
}

/// The parts of our field set, and of the other managers' sets, that describe one value.
struct FieldSets<'a> {
    ours: Option<&'a Value>,
    others: Vec<&'a Value>,
}

/// Merges `desired` into `live`, and removes the fields that are in the set `ours` but no longer in `desired`.
pub(super) fn merge(
    live: &Value,
    desired: &Value,
    ours: Option<&Value>,
    others: Vec<&Value>,
) -> Merged {
    let mut foreign = Vec::new();
    let json = merge_value(
        live,
        desired,
        &FieldSets { ours, others },
        &mut Vec::new(),
        &mut foreign,
    );
    Merged { json, foreign }
}

impl Merged {
    /// The object without the values at these positions of [`foreign`](Self::foreign).
    pub(super) fn without(&self, positions: &[usize]) -> Value {
        let mut json = self.json.clone();
        let mut positions = positions.to_vec();
        // A later item goes first, so that the indexes of the earlier items stay valid.
        positions.sort_unstable();
        for at in positions.into_iter().rev() {
            json_patch::jsonptr::PointerBuf::from_tokens(&self.foreign[at]).delete(&mut json);
        }
        json
    }

    /// The object [without](Self::without) the `removed` foreign values. Also returns, for each foreign value that
    /// remains, its position in `self`.
    pub(super) fn remaining(&self, removed: &[usize]) -> (Self, Vec<usize>) {
        let has_gone = |at: &usize| {
            removed
                .iter()
                .any(|gone| self.foreign[*at].starts_with(&self.foreign[*gone]))
        };
        let positions: Vec<usize> = (0..self.foreign.len()).filter(|at| !has_gone(at)).collect();
        let moved_up = |path: &Path| -> Path {
            let step_at = |(depth, step): (usize, &String)| {
                let Ok(index) = step.parse::<usize>() else {
                    return step.clone();
                };
                let is_earlier_item = |gone: &&Path| {
                    gone.len() == depth + 1
                        && gone[..depth] == path[..depth]
                        && gone[depth].parse().is_ok_and(|it: usize| it < index)
                };
                (index
                    - removed
                        .iter()
                        .map(|at| &self.foreign[*at])
                        .filter(is_earlier_item)
                        .count())
                .to_string()
            };
            path.iter().enumerate().map(step_at).collect()
        };
        let foreign = positions
            .iter()
            .map(|at| moved_up(&self.foreign[*at]))
            .collect();
        (
            Self {
                json: self.without(removed),
                foreign,
            },
            positions,
        )
    }
}

/// The merge patch that turns `before` into `after`.
pub(super) fn patch_between(before: &Value, after: &Value) -> Value {
    let (Value::Object(before), Value::Object(after)) = (before, after) else {
        return after.clone();
    };
    let removed = before
        .keys()
        .filter(|name| !after.contains_key(*name))
        .map(|name| (name.clone(), Value::Null));
    let changed = after
        .iter()
        .filter(|(name, value)| before.get(*name) != Some(value));
    let changed = changed.map(|(name, value)| {
        (
            name.clone(),
            patch_between(before.get(name).unwrap_or(&Value::Null), value),
        )
    });
    Value::Object(removed.chain(changed).collect())
}

impl<'a> FieldSets<'a> {
    fn field(&self, name: &str) -> Self {
        Self {
            ours: self.ours.and_then(|it| fields::field(it, name)),
            others: self
                .others
                .iter()
                .filter_map(|it| fields::field(it, name))
                .collect(),
        }
    }

    fn items(&self, live: &[Value]) -> Vec<Self> {
        let sets_in = |set: &'a Value| -> Vec<Option<&'a Value>> {
            let items = fields::items(set);
            fields::entries_for(&items, live)
                .into_iter()
                .map(|it| Some(it?.set))
                .collect()
        };
        let ours = self.ours.map(sets_in);
        let others: Vec<_> = self.others.iter().copied().map(sets_in).collect();
        let held = |at: usize| Self {
            ours: ours.as_ref().and_then(|it| it[at]),
            others: others.iter().filter_map(|it| it[at]).collect(),
        };
        (0..live.len()).map(held).collect()
    }

    fn sets(&self) -> impl Iterator<Item = &'a Value> {
        self.ours.into_iter().chain(self.others.iter().copied())
    }

    /// A field set that holds individual parts of the value. There is none if the value is atomic.
    fn with_parts(&self) -> Option<&'a Value> {
        self.sets().find(|it| !is_leaf(it))
    }
}

fn merge_value(
    live: &Value,
    desired: &Value,
    held: &FieldSets<'_>,
    path: &mut Path,
    foreign: &mut Vec<Path>,
) -> Value {
    let is_held_whole = held.sets().next().is_some() && held.with_parts().is_none();
    match (live, desired) {
        (Value::Object(live), Value::Object(desired)) if !is_held_whole => {
            merge_fields(live, desired, held, path, foreign).into()
        }
        (Value::Array(live), Value::Array(desired)) if let Some(set) = held.with_parts() => {
            merge_items(live, desired, set, held, path, foreign).into()
        }
        _ => desired.clone(),
    }
}

fn merge_fields(
    live: &Map<String, Value>,
    desired: &Map<String, Value>,
    held: &FieldSets<'_>,
    path: &mut Path,
    foreign: &mut Vec<Path>,
) -> Map<String, Value> {
    let mut merged = Map::new();
    for (name, desired) in desired {
        path.push(name.clone());
        merged.insert(
            name.clone(),
            merge_value(
                live.get(name).unwrap_or(&Value::Null),
                desired,
                &held.field(name),
                path,
                foreign,
            ),
        );
        path.pop();
    }
    for (name, live) in live.iter().filter(|(name, _)| !desired.contains_key(*name)) {
        if let Some(left) = remainder(name, live, &held.field(name)) {
            add_foreign(
                [&path[..], std::slice::from_ref(name)].concat(),
                &left,
                foreign,
            );
            merged.insert(name.clone(), left);
        }
    }
    merged
}

/// The desired items keep their order, and each other item stays behind the desired ones that it followed.
fn merge_items(
    live: &[Value],
    desired: &[Value],
    set: &Value,
    held: &FieldSets<'_>,
    path: &mut Path,
    foreign: &mut Vec<Path>,
) -> Vec<Value> {
    let items = fields::items(set);
    let positions = fields::pair(
        &fields::key_names(&items),
        &Vec::from_iter(desired),
        &Vec::from_iter(live),
    );
    let mut desired_at = vec![None; live.len()];
    for (wanted, at) in positions.iter().enumerate() {
        at.inspect(|at| desired_at[*at] = Some(wanted));
    }
    let held = held.items(live);

    let mut merged = Vec::new();
    let mut next = 0;
    for at in 0..=live.len() {
        let end = desired_at
            .get(at)
            .map_or(Some(desired.len()), |it| it.map(|wanted| wanted + 1));
        if end.is_none()
            && let Some(left) = remainder("", &live[at], &held[at])
        {
            add_foreign(
                [&path[..], &[merged.len().to_string()]].concat(),
                &left,
                foreign,
            );
            merged.push(left);
        }
        while next < end.unwrap_or_default() {
            path.push(merged.len().to_string());
            merged.push(positions[next].map_or_else(
                || desired[next].clone(),
                |at| merge_value(&live[at], &desired[next], &held[at], path, foreign),
            ));
            path.pop();
            next += 1;
        }
    }
    merged
}

/// Adds `path` to `foreign`, and each list item within `value` too. Such an item can be removed alone, such as one
/// volume mount of an injected sidecar.
fn add_foreign(path: Path, value: &Value, foreign: &mut Vec<Path>) {
    fn add_items(path: &Path, value: &Value, foreign: &mut Vec<Path>) {
        for (name, field) in value.as_object().into_iter().flatten() {
            add_items(
                &[&path[..], std::slice::from_ref(name)].concat(),
                field,
                foreign,
            );
        }
        for (at, item) in value
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
            .filter(|(_, item)| item.is_object())
        {
            add_foreign([&path[..], &[at.to_string()]].concat(), item, foreign);
        }
    }
    foreign.push(path.clone());
    add_items(&path, value, foreign);
}

/// What stays of a value that is not desired.
fn remainder(name: &str, live: &Value, held: &FieldSets<'_>) -> Option<Value> {
    if held.ours.is_none() {
        return Some(live.clone());
    }
    if held.others.is_empty() && !OPEN_MAPS.contains(&name) {
        return None;
    }
    match live {
        Value::Object(fields) if held.with_parts().is_some() => {
            let left: Map<_, _> = fields
                .iter()
                .filter_map(|(name, it)| {
                    Some((name.clone(), remainder(name, it, &held.field(name))?))
                })
                .collect();
            (!left.is_empty()).then(|| left.into())
        }
        Value::Array(items) if held.with_parts().is_some() => Some(
            items
                .iter()
                .zip(held.items(items))
                .filter_map(|(item, held)| remainder("", item, &held))
                .collect(),
        ),
        _ => (!held.others.is_empty()).then(|| live.clone()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ours_is_replaced_or_removed_and_the_rest_is_foreign() {
        let item = |name: &str| json!({"name": name});
        let entry = json!({"f:name": {}});
        let ours = json!({"f:left": {}, "f:list": {r#"k:{"name":"a"}"#: entry, r#"k:{"name":"left"}"#: entry}});
        let live =
            json!({"left": 1, "default": 1, "list": [item("theirs"), item("a"), item("left")]});
        let merged = merge(
            &live,
            &json!({"list": [item("a"), item("new")]}),
            Some(&ours),
            Vec::new(),
        );
        assert_eq!(
            merged.json,
            json!({"default": 1, "list": [item("theirs"), item("a"), item("new")]})
        );
        assert_eq!(merged.foreign, [vec!["list", "0"], vec!["default"]]);

        let mut patched = live.clone();
        json_patch::merge(
            &mut patched,
            &patch_between(&live, &merged.without(&[0, 1])),
        );
        assert_eq!(patched, json!({"list": [item("a"), item("new")]}));
    }
}
