//! The *yielded* fields of a copy or a child: the fields that we leave to other controllers or
//! users.

use json_patch::jsonptr;
use serde_json::{Map, Value};

use crate::{Error, Result};

#[derive(Clone, Default, PartialEq)]
pub(crate) struct YieldedFields(Vec<Pointer>);

/// A JSON pointer, as in RFC 6901.
#[derive(Clone, PartialEq)]
struct Pointer {
    text: String,
    /// The keys and indexes that lead to the field, unescaped. There is at least one.
    path: Vec<String>,
}

/// What to do with a parent object that is empty once a yielded field has been removed from it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum EmptyParents {
    /// For writing, since an empty object can have a meaning, as `emptyDir` has.
    Keep,
    /// For comparing, since whoever sets the field may have made its parents too.
    Remove,
}

impl YieldedFields {
    pub(crate) fn add(&mut self, pointer: String) -> Result<()> {
        self.0.push(Pointer::parse(pointer)?);
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The keys and indexes that lead to each field.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &[String]> {
        self.0.iter().map(|pointer| &*pointer.path)
    }

    /// Whether the entry `name` of `map`, which is `labels` or `annotations`, is yielded.
    pub(crate) fn has_metadata(&self, map: &str, name: &str) -> bool {
        let path = ["metadata", map, name];
        self.0.iter().any(|pointer| {
            pointer.path.len() <= path.len() && pointer.path.iter().zip(path).all(|(a, b)| a == b)
        })
    }

    /// Removes the fields from `body`.
    pub(crate) fn remove_from(&self, body: &mut Value, parents: EmptyParents) -> Result<()> {
        for pointer in &self.0 {
            remove(body, &pointer.path, parents).map_err(|why| invalid(&pointer.text, why))?;
        }
        Ok(())
    }

    /// Gives `body` the values that the fields have in `stored`.
    pub(crate) fn carry_over(&self, stored: &Value, body: &mut Value) {
        for pointer in &self.0 {
            carry_over(stored, body, &pointer.path);
        }
    }
}

impl Pointer {
    fn parse(text: String) -> Result<Self> {
        if !text.starts_with('/') {
            let why = "it must be a JSON pointer, such as \"/secrets\"";
            return Err(invalid(&text, why));
        }
        let Ok(pointer) = jsonptr::Pointer::parse(&text) else {
            let why = "a '~' must be written \"~0\", and a '/' in a key \"~1\"";
            return Err(invalid(&text, why));
        };
        let path: Vec<String> = pointer.tokens().map(|it| it.decoded().into()).collect();
        // No object has a field with an empty name, so this is a typo that would yield nothing.
        if path.iter().any(String::is_empty) {
            return Err(invalid(
                &text,
                "each '/' must be followed by a field's name",
            ));
        }
        Ok(Self { text, path })
    }
}

fn invalid(pointer: &str, why: &str) -> Error {
    Error::invalid(format!("invalid yielded field {pointer:?}: {why}"))
}

fn remove(value: &mut Value, path: &[String], parents: EmptyParents) -> Result<(), &'static str> {
    match (value, path) {
        (Value::Object(fields), [name]) => {
            fields.remove(name);
        }
        (Value::Object(fields), [name, rest @ ..]) => {
            let Some(child) = fields.get_mut(name) else {
                return Ok(());
            };
            remove(child, rest, parents)?;
            if parents == EmptyParents::Remove && child.as_object().is_some_and(Map::is_empty) {
                fields.remove(name);
            }
        }
        // Removing one item would change the indexes of all the later items.
        (Value::Array(_), [_]) => return Err("it names an item of a list; yield the whole list"),
        (Value::Array(items), [index, rest @ ..]) => {
            let index: usize = index
                .parse()
                .or(Err("a step into a list must be an index"))?;
            if let Some(item) = items.get_mut(index) {
                remove(item, rest, parents)?;
            }
        }
        _ => {}
    }
    Ok(())
}

/// Copies the value at `path` from `from` to `to`. Parent objects that `to` lacks are created. If the path leads
/// through a list item that `to` lacks, nothing is copied, because that item is no longer wanted.
pub(crate) fn carry_over(from: &Value, to: &mut Value, path: &[String]) {
    let Some((step, rest)) = path.split_first() else {
        to.clone_from(from);
        return;
    };
    if let Some(items) = from.as_array() {
        if let Ok(index) = step.parse::<usize>()
            && let Some(to) = to.get_mut(index)
            && let Some(from) = counterpart(items, to, index)
        {
            carry_over(from, to, rest);
        }
    } else if let Some(from) = from.get(step)
        && (to.is_object() || to.is_null())
    {
        let mut field = to.get_mut(step).map(Value::take).unwrap_or_default();
        carry_over(from, &mut field, rest);
        if !field.is_null() {
            to[step] = field;
        }
    }
}

/// Finds the item in `items` that corresponds to `item`. Others may have added items to the list,
/// so items are matched by name. Only an item with no name is matched by its index.
fn counterpart<'a>(items: &'a [Value], item: &Value, index: usize) -> Option<&'a Value> {
    match item.get("name") {
        Some(name) => items.iter().find(|it| it["name"] == *name),
        None => items.get(index),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn yielded(pointer: &str) -> YieldedFields {
        let mut fields = YieldedFields::default();
        fields.add(pointer.into()).unwrap();
        fields
    }

    #[test]
    fn only_a_json_pointer_to_a_field_is_taken() {
        for bad in [
            "",
            "secrets",
            "/",
            "/secrets/",
            "/a//b",
            "/a~",
            "/a~2",
            "/a~~0",
        ] {
            assert!(Pointer::parse(bad.into()).is_err(), "{bad:?}");
        }
        let pointer = Pointer::parse("/a~1b/~01".into()).unwrap();
        assert_eq!(pointer.path, ["a/b", "~1"]);
    }

    #[test]
    fn a_label_is_yielded_by_its_own_pointer_or_one_above_it() {
        for (pointer, expected) in [
            ("/metadata", true),
            ("/metadata/labels", true),
            ("/metadata/labels/a~1b", true),
            ("/metadata/labels/a~1b/c", false),
            ("/metadata/labels/a", false),
            ("/metadata/annotations", false),
        ] {
            assert_eq!(
                yielded(pointer).has_metadata("labels", "a/b"),
                expected,
                "{pointer}"
            );
        }
    }

    #[test]
    fn empty_parents_go_only_on_request() {
        let without = |parents| {
            let mut body = json!({"a": {"b": {"c": 1}}, "d": {}});
            yielded("/a/b/c").remove_from(&mut body, parents).unwrap();
            body
        };
        assert_eq!(
            without(EmptyParents::Keep),
            json!({"a": {"b": {}}, "d": {}})
        );
        assert_eq!(without(EmptyParents::Remove), json!({"d": {}}));
    }

    #[test]
    fn a_field_of_an_item_can_be_yielded_and_an_item_cannot() {
        let without = |pointer| {
            let mut body = json!({"list": [{"a": 1, "b": 2}]});
            let result = yielded(pointer).remove_from(&mut body, EmptyParents::Remove);
            result.ok().map(|()| body)
        };
        assert_eq!(without("/list/0/a"), Some(json!({"list": [{"b": 2}]})));
        assert_eq!(
            without("/list/1/a"),
            Some(json!({"list": [{"a": 1, "b": 2}]}))
        );
        assert_eq!(without("/list/0"), None);
        assert_eq!(without("/list/*/a"), None);
    }

    #[test]
    fn a_value_is_carried_over_with_its_parents_but_brings_back_no_item() {
        let stored = json!({"a": {"b": 1, "c": 2}, "list": [{"x": 1}, {"x": 2}]});
        for (pointer, mut body, expected) in [
            ("/a/b", json!({}), json!({"a": {"b": 1}})),
            (
                "/a/b",
                json!({"a": {"c": 3}}),
                json!({"a": {"b": 1, "c": 3}}),
            ),
            ("/a/b", json!({"a": "text"}), json!({"a": "text"})),
            ("/a/unset", json!({}), json!({})),
            (
                "/list/0/x",
                json!({"list": [{}]}),
                json!({"list": [{"x": 1}]}),
            ),
            ("/list/1/x", json!({"list": [{}]}), json!({"list": [{}]})),
            ("/list/0/x", json!({}), json!({})),
        ] {
            yielded(pointer).carry_over(&stored, &mut body);
            assert_eq!(body, expected, "{pointer}");
        }
    }
}
