//! Each module uses only the layers above it, as docs/architecture.md draws them.

use std::path::{Path, PathBuf};

/// The modules of the first layer may use each other. Those of the others may not.
const LAYERS: [&[&str]; 8] = [
    &[
        "access",
        "condition",
        "deadline",
        "digest",
        "error",
        "marks",
        "names",
        "report",
    ],
    &["gate"],
    &["live", "telemetry"],
    &["informer", "pass", "preflight"],
    &["cache", "leadership", "pods"],
    &["driver", "projection", "propagation", "tokens"],
    &["consul", "probes"],
    &["properties", "testing"],
];

fn layer(module: &str) -> usize {
    LAYERS
        .iter()
        .position(|it| it.contains(&module))
        .unwrap_or_else(|| panic!("{module} is in no layer"))
}

/// The module behind a name at the crate's root.
fn module_of(name: &str) -> &str {
    match name {
        "Cache" => "cache",
        "Driver" => "driver",
        "ReadinessGate" => "gate",
        "offline_client" => "preflight",
        _ if name.starts_with(char::is_uppercase) => "error",
        _ => name,
    }
}

/// The first name of each path in `crate::a::b` or `crate::{a::{b, c}, d}`.
fn roots(path: &str) -> Vec<&str> {
    let name = |at: usize| {
        path[at..]
            .trim_start()
            .split(|it: char| !it.is_alphanumeric() && it != '_')
            .next()
    };
    let (mut depth, mut names) = (0, Vec::from_iter(name(0)));
    for (at, char) in path.char_indices() {
        depth += i32::from(char == '{') - i32::from(char == '}');
        match (depth, char) {
            (0, _) => break,
            (1, '{' | ',') => names.extend(name(at + 1)),
            _ => {}
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

fn files(path: &Path) -> Vec<PathBuf> {
    path.read_dir().map_or(vec![path.into()], |all| {
        all.flat_map(|it| files(&it.unwrap().path())).collect()
    })
}

#[test]
fn no_module_uses_its_own_layer_or_a_later_one() {
    assert_eq!(roots("{a::{b, c},\n D,\n};, e"), ["a", "D"]);
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in files(&source)
        .iter()
        .filter(|it| !it.ends_with("lib.rs") && !it.ends_with("tests.rs"))
    {
        let top = file.strip_prefix(&source).unwrap().iter().next().unwrap();
        let own = top.to_str().unwrap().trim_end_matches(".rs");
        let text = std::fs::read_to_string(file).unwrap();
        let lines = text.lines().take_while(|line| *line != "mod tests {");
        let code = lines
            .filter(|line| !line.trim_start().starts_with("//"))
            .collect::<Vec<_>>()
            .join("\n");
        for used in code
            .split("crate::")
            .skip(1)
            .flat_map(roots)
            .map(module_of)
            .filter(|it| *it != own)
        {
            assert!(
                layer(used) < layer(own).max(1),
                "{} uses {used}",
                file.display()
            );
        }
    }
}
