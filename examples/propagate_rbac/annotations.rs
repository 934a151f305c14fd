//! HNC's annotations, with which a source selects among the descendants of its namespace.

use std::collections::BTreeMap;

use kube::{Resource, ResourceExt};

use crate::{selector, tree::depth_label};

/// Whether `source` selects a descendant with these labels. `Err` if any annotation does not parse.
pub fn selects(source: &impl Resource, labels: &BTreeMap<String, String>) -> Result<bool, String> {
    let annotation = |name: &str| {
        let value = source
            .annotations()
            .get(&format!("propagate.hnc.x-k8s.io/{name}"));
        value.map_or("", |value| value.trim())
    };
    let none = match &*annotation("none").to_ascii_lowercase() {
        "" | "0" | "f" | "false" => false,
        "1" | "t" | "true" => true,
        other => return Err(format!("none: {other:?} is neither true nor false")),
    };
    let by_label =
        selector::matches(annotation("select"), labels).map_err(|why| format!("select: {why}"))?;
    let by_tree = tree_select(annotation("treeSelect"), labels)
        .map_err(|why| format!("treeSelect: {why}"))?;
    Ok(!none && by_label && by_tree)
}

/// `a, !b` selects the subtree of `a`, but not that of `b`.
fn tree_select(text: &str, labels: &BTreeMap<String, String>) -> Result<bool, String> {
    if text.is_empty() {
        return Ok(true);
    }
    let terms: Vec<&str> = text.split(',').map(str::trim).collect();
    if terms.iter().filter(|term| !term.starts_with('!')).count() > 1 {
        return Err("it may have only one namespace that is not negated".into());
    }
    let mut selected = true;
    for term in terms {
        let name = term.strip_prefix('!').unwrap_or(term);
        if !is_namespace_name(name) {
            return Err(format!("{name:?} is not the name of a namespace"));
        }
        let is_in_subtree = labels.contains_key(&depth_label(name));
        let is_negated = term.starts_with('!');
        selected &= is_in_subtree != is_negated;
    }
    Ok(selected)
}

fn is_namespace_name(name: &str) -> bool {
    let only_in_labels = |it: char| it.is_ascii_uppercase() || it == '.' || it == '_';
    selector::is_name(name) && !name.contains(only_in_labels)
}
