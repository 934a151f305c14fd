//! Reads the YAML files that the command line names.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

pub struct YamlFile {
    pub path: PathBuf,
    pub text: String,
}

impl YamlFile {
    pub fn is_a_delete(&self) -> bool {
        let name = file_name(&self.path);
        let mut words = name.split(|it: char| !it.is_alphabetic());
        words.any(|word| word == "delete")
    }
}

/// Reads a file, or the YAML and JSON files in a folder, in order.
pub fn read(path: &Path) -> Result<Vec<YamlFile>> {
    let cannot_read = |path: &Path| format!("cannot read {}", path.display());
    let mut paths = vec![path.to_owned()];
    if path.is_dir() {
        let entries = fs::read_dir(path).and_then(|it| it.map(|entry| Ok(entry?.path())).collect());
        paths = entries.with_context(|| cannot_read(path))?;
        paths.retain(|it| is_yaml(&file_name(it)));
        paths.sort_by_key(|it| order(&file_name(it)));
        ensure!(
            !paths.is_empty(),
            "{} has no .yaml, .yml or .json file",
            path.display()
        );
    }
    let read_one = |path: PathBuf| {
        let text = fs::read_to_string(&path).with_context(|| cannot_read(&path))?;
        Ok(YamlFile { path, text })
    };
    paths.into_iter().map(read_one).collect()
}

fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase()
}

/// Editors and file managers leave hidden files, and kustomize's own file is no object.
fn is_yaml(name: &str) -> bool {
    let has_extension = [".yaml", ".yml", ".json"]
        .iter()
        .any(|it| name.ends_with(it));
    has_extension && !name.starts_with('.') && !name.starts_with("kustomization.")
}

/// Pads each number in a name, so that `step-10` comes after `step-9`.
fn order(name: &str) -> Vec<Vec<u8>> {
    let parts = name
        .as_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let pad = |part: &[u8]| match part[0] {
        b'0'..=b'9' => [&vec![b'0'; 20_usize.saturating_sub(part.len())], part].concat(),
        _ => part.to_vec(),
    };
    parts.map(pad).collect()
}
