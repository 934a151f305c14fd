//! The annotations with which a source narrows its reach.

use std::collections::BTreeMap;

use kube::{Resource, ResourceExt};

use crate::{selector, tree::depth_label};

/// Whether `source` may go to a descendant with these labels. `Err` if any annotation does not parse.
pub fn reaches(source: &impl Resource, labels: &BTreeMap<String, String>) -> Result<bool, String> {
    let annotation = |name: &str| {
        source
            .annotations()
            .get(&format!("propagate.hnc.x-k8s.io/{name}"))
            .map_or("", |it| it.trim())
    };
    let none = match &*annotation("none").to_ascii_lowercase() {
        "" | "0" | "f" | "false" => false,
        "1" | "t" | "true" => true,
        other => return Err(format!("none: {other:?} is neither true nor false")),
    };
    let selected =
        selector::matches(annotation("select"), labels).map_err(|why| format!("select: {why}"))?;
    let in_tree = tree_select(annotation("treeSelect"), labels)
        .map_err(|why| format!("treeSelect: {why}"))?;
    Ok(!none && selected && in_tree)
}

/// `a, !b`: within the subtree of `a`, but not that of `b`.
fn tree_select(text: &str, labels: &BTreeMap<String, String>) -> Result<bool, String> {
    let terms: Vec<&str> = text
        .split(',')
        .map(str::trim)
        .filter(|_| !text.is_empty())
        .collect();
    if terms.iter().filter(|term| !term.starts_with('!')).count() > 1 {
        return Err("it may have only one namespace that is not negated".into());
    }
    terms.iter().try_fold(true, |all, term| {
        let (wanted, name) = term
            .strip_prefix('!')
            .map_or((true, *term), |name| (false, name));
        if !selector::is_name(name)
            || name.contains(|it: char| it.is_ascii_uppercase() || it == '.' || it == '_')
        {
            return Err(format!("{name:?} is not the name of a namespace"));
        }
        Ok(all && labels.contains_key(&depth_label(name)) == wanted)
    })
}
