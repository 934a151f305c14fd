//! Each module uses only the layers above it, and docs/contributing/architecture.md draws every one of them.

use std::path::{Path, PathBuf};

/// The layers of the diagram, first to last. A private module is named `internal/NAME`.
fn layers() -> Vec<Vec<&'static str>> {
    let page = include_str!("../../docs/contributing/architecture.md");
    let diagram = page.split("```").nth(1).unwrap();
    let rows = diagram.lines().skip(1).filter(|row| row.trim() != "│");
    let mut layers: Vec<Vec<&str>> = Vec::new();
    for row in rows {
        let modules = row.trim().split("   ").next().unwrap();
        let modules = modules
            .split('·')
            .map(str::trim)
            .filter(|it| !it.is_empty());
        match layers.last_mut() {
            // A row that starts with a dot carries on the layer above.
            Some(layer) if row.trim().starts_with('·') => layer.extend(modules),
            _ => layers.push(modules.collect()),
        }
    }
    layers
}

fn layer(module: &str) -> usize {
    let found = layers().iter().position(|it| it.contains(&module));
    found.unwrap_or_else(|| panic!("{module} is not in the diagram"))
}

/// The module that a path from the crate's root leads into.
fn module_of(path: &[&str]) -> String {
    match path {
        ["internal", name, ..] => format!("internal/{name}"),
        ["Cache", ..] => "cache".into(),
        ["Driver", ..] => "driver".into(),
        ["Operator", ..] => "operator".into(),
        ["ReadinessGate", ..] => "gate".into(),
        ["Context", ..] => "context".into(),
        ["offline_client", ..] => "internal/client".into(),
        [name, ..] if name.starts_with(char::is_uppercase) => "error".into(),
        [name, ..] => name.to_string(),
        [] => unreachable!(),
    }
}

/// Every path in the text that follows `crate::`, such as `a::b` or `{a::{b, c}, d}`.
fn paths(text: &str) -> Vec<Vec<&str>> {
    let is_word = |it: char| it.is_alphanumeric() || it == '_';
    let mut found = Vec::new();
    let mut path = Vec::new();
    let mut groups = Vec::new();
    let mut rest = text;
    loop {
        rest = rest.trim_start();
        if let Some(inside) = rest.strip_prefix('{') {
            groups.push(path.len());
            rest = inside;
            continue;
        }
        let (word, after) = rest.split_at(rest.find(|it| !is_word(it)).unwrap_or(rest.len()));
        if !word.is_empty() {
            path.push(word);
            if let Some(more) = after.strip_prefix("::") {
                rest = more;
                continue;
            }
            found.push(path.clone());
        }
        if groups.is_empty() {
            return found;
        }
        let end = after.find([',', '}']).unwrap();
        if after[end..].starts_with('}') {
            groups.pop();
        }
        let Some(depth) = groups.last() else {
            return found;
        };
        path.truncate(*depth);
        rest = &after[end + 1..];
    }
}

fn files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|it| files(&it.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

#[test]
fn the_paths_of_a_nested_import_are_all_found() {
    let found = paths("{a::{b, c as x},\n D, e::f,\n};, g");
    assert_eq!(found, [&["a", "b"][..], &["a", "c"], &["D"], &["e", "f"]]);
    assert_eq!(paths("a::b(c, d)"), [["a", "b"]]);
}

#[test]
fn no_module_uses_its_own_layer_or_a_later_one() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut modules = Vec::new();
    for file in files(&source) {
        let path = file.strip_prefix(&source).unwrap().with_extension("");
        let path: Vec<&str> = path.iter().map(|it| it.to_str().unwrap()).collect();
        if matches!(path[..], ["lib"] | ["internal"] | [.., "tests"]) {
            continue;
        }
        let own = module_of(&path);
        let text = std::fs::read_to_string(&file).unwrap();
        let lines = text.lines().take_while(|line| *line != "mod tests {");
        let code: String = lines
            .filter(|it| !it.trim_start().starts_with("//"))
            .collect();
        let used = code.split("crate::").skip(1).flat_map(paths);
        for used in used.map(|path| module_of(&path)).filter(|it| *it != own) {
            // The modules of the first layer may use each other.
            let are_partners = [&own, &used]
                .iter()
                .all(|it| ["context", "gate"].contains(&it.as_str()));
            let allowed = layer(&used) < layer(&own).max(1) || are_partners;
            assert!(allowed, "{} uses {used}", file.display());
        }
        assert!(layer(&own) < layers().len());
        modules.push(own);
    }
    for drawn in layers().concat() {
        assert!(modules.iter().any(|it| it == drawn), "{drawn} is no module");
    }
}
