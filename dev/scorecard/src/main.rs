//! Re-enacts fourteen published operator bugs, and prints which of them the explorer finds with no
//! invariant, and which this crate prevents. It fails if a row does not come out as recorded.
//!
//! Usage: `scripts/scorecard [--verbose] [ROW... | --speed [--nodes]]`
//!
//! Sieve (Sun et al., OSDI 2022) found the bugs. The operators here are our own, and share only the
//! mechanism with the originals.
#![allow(clippy::disallowed_methods, reason = "these operators play users")]

mod database;
mod rows;
mod speed;
mod steady;
mod stock;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, future, stream};
use kube_steady::testing::{ControlPlane, Counterexample, Explorer, Steps};
use support::cluster::crd;

use crate::rows::{ROWS, Row};

/// These operators retry within a fraction of a second, so a wrong state that lasts this long stays.
/// A version that should pass gets the explorer's longer default, which costs it no time.
const PATIENCE: Duration = Duration::from_secs(6);

/// A row mostly waits: for its clean runs, and for a wrong state to last.
const ROWS_AT_ONCE: usize = 3;

#[tokio::main]
async fn main() -> Result<()> {
    let mut arguments: Vec<String> = std::env::args().skip(1).collect();
    let mut flag = |name| arguments.extract_if(.., |it| it == name).count() > 0;
    let verbose = flag("--verbose");
    if flag("--speed") {
        return speed::measure(flag("--nodes"), verbose).await;
    }
    let mut chosen = Vec::new();
    for argument in arguments {
        let row = ROWS.iter().find(|row| row.number.to_string() == argument);
        chosen.push(row.with_context(|| format!("{argument:?} is no row from 1 to 14"))?);
    }
    if chosen.is_empty() {
        chosen.extend(&ROWS);
    }

    let plane = ControlPlane::start().await?;
    plane.apply(&crd(database::GROUP, "v1", "Database")).await?;

    println!("| # | Bug | Pattern | On stock kube-runtime | On kube-steady |");
    println!("|---|---|---|---|---|");
    let mut found = 0;
    let mut prevented = 0;
    let mut unexpected = Vec::new();
    let score = async |row| {
        let stock = explore(&plane, row, Version::Stock, verbose);
        let steady = explore(&plane, row, Version::Steady, verbose);
        (row, future::join(stock, steady).await)
    };
    let mut scores = stream::iter(chosen.clone())
        .map(score)
        .buffered(ROWS_AT_ONCE);
    while let Some((row, (stock, steady))) = scores.next().await {
        let Row {
            number,
            bug,
            pattern,
            ..
        } = row;
        println!("| {number} | {bug} | {pattern:?} | {stock} | {steady} |");

        found += usize::from(matches!(stock, Score::Found(_)));
        prevented += usize::from(matches!(steady, Score::Passed(_)));
        match (stock, steady, row.is_prevented) {
            (Score::Found(_), Score::Passed(_), true) => {}
            (Score::Found(_), Score::Found(_), false) => {}
            _ => unexpected.push(number),
        }
    }
    let rows = chosen.len();
    println!("\nThe explorer found {found} of {rows}, and kube-steady prevented {prevented}.");
    ensure!(
        unexpected.is_empty(),
        "these rows did not come out as recorded: {unexpected:?}"
    );
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Version {
    Stock,
    Steady,
}

/// What came of exploring one version of a row.
enum Score {
    /// The first schedule that shows the row's symptom.
    Found(String),
    /// Something failed, but not with the row's symptom.
    OtherFailure(String),
    Passed(usize),
}

async fn explore(plane: &ControlPlane, row: &Row, version: Version, verbose: bool) -> Score {
    let operator = match version {
        Version::Stock => row.stock,
        Version::Steady => row.steady,
    };
    let steps = Steps::new(plane, async |client, _| operator(client).await);
    let mut explorer = Explorer::new((row.steps)(steps))
        .keep_going()
        .progress(move |line| {
            if verbose {
                eprintln!("{line}");
            }
        });
    if version == Version::Stock {
        explorer = explorer.disruptions(row.pattern.disruptions().iter().copied());
    }
    if version == Version::Stock || !row.is_prevented {
        explorer = explorer.patience(PATIENCE);
    }
    let failures = match explorer.run().await {
        Ok(exploration) => return Score::Passed(exploration.schedules()),
        Err(failures) => failures,
    };
    if verbose {
        eprintln!("{failures}\n");
    }
    let shows_symptom = |failure: &&Counterexample| {
        let mut parts = row.symptom.iter();
        parts.all(|part| failure.problem().contains(part))
    };
    let found = failures.all().find(shows_symptom);
    match found.and_then(Counterexample::id) {
        Some(id) => Score::Found(id),
        None => Score::OtherFailure(failures.problem().replace('\n', " ")),
    }
}

impl std::fmt::Display for Score {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Found(id) => write!(f, "found by `{id}`"),
            Self::OtherFailure(problem) => write!(f, "failed in another way: {problem}"),
            Self::Passed(schedules) => write!(f, "passed {schedules} schedules"),
        }
    }
}
