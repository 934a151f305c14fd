//! Prints tables, and with `--write` puts them into the page that shows them.

use std::{path::PathBuf, sync::OnceLock};

static PAGE: OnceLock<PathBuf> = OnceLock::new();

pub fn write_to(path: PathBuf) {
    assert!(path.is_file(), "there is no {}", path.display());
    PAGE.set(path).unwrap();
}

/// In the page, it replaces the table whose first heading is the same.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
    let mut table = format!("| {} |\n", headings.join(" | "));
    table += &format!("|{}\n", "---|".repeat(headings.len()));
    for cells in rows {
        table += &format!("| {} |\n", cells.join(" | "));
    }
    println!("\n{table}");

    let Some(path) = PAGE.get() else { return };
    let mut text = std::fs::read_to_string(path).unwrap();
    let Some(blank) = text.find(&format!("\n\n| {} |", headings[0])) else {
        return eprintln!("{} has no table {:?}", path.display(), headings[0]);
    };
    let start = blank + 2;
    let lines = text[start..].split_inclusive('\n');
    let length: usize = lines
        .take_while(|it| it.starts_with('|'))
        .map(str::len)
        .sum();
    text.replace_range(start..start + length, &table);
    std::fs::write(path, text).unwrap();
}

/// Writes the chart beside the page.
pub fn chart(svg: &str) {
    if let Some(path) = PAGE.get() {
        std::fs::write(path.with_extension("svg"), svg).unwrap();
    }
}
