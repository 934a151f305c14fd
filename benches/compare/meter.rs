//! Measures a process, and sums up the rounds.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Instant,
};

use kube_steady::testing::Faults;
use rustix::time::{ClockId, clock_gettime};

use crate::page;

/// Figures by name.
pub type Reading = BTreeMap<String, f64>;

/// The bytes of all the bodies that this process has received.
pub static RECEIVED: AtomicUsize = AtomicUsize::new(0);

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// A field of the status of a process, which is a pid or `self`.
pub fn mebibytes(process: &str, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

pub struct Meter {
    cpu: f64,
    wall: Instant,
    faults: Faults,
}

impl Meter {
    pub fn start(faults: &Faults) -> Self {
        // This resets the peak.
        std::fs::write("/proc/self/clear_refs", "5").unwrap();
        faults.clear();
        RECEIVED.store(0, Relaxed);
        Self {
            faults: faults.clone(),
            wall: Instant::now(),
            cpu: cpu_seconds(),
        }
    }

    pub fn stop(&self) -> Reading {
        let (cpu, wall, requests) = (
            cpu_seconds() - self.cpu,
            self.wall.elapsed().as_secs_f64(),
            self.faults.requests(),
        );
        let count = |matches: fn(&kube_steady::testing::Request) -> bool| {
            requests.iter().filter(|it| matches(it)).count() as f64
        };
        let figures = [
            ("cpu", cpu),
            ("wall", wall),
            ("received", RECEIVED.load(Relaxed) as f64 / 1024.0),
            ("peak", mebibytes("self", "VmHWM:")),
            ("steady", mebibytes("self", "VmRSS:")),
            ("requests", count(|it| it.resource() != "tokens")),
            (
                "gets",
                count(|it| it.verb() == "get" && it.name().is_some()),
            ),
            (
                "lists",
                count(|it| {
                    it.verb() == "list"
                        && it.resource() != "tokens"
                        && it.param("continue").is_none()
                }),
            ),
            ("writes", count(|it| it.is_write())),
            ("token lists", count(|it| it.is("list", "tokens"))),
        ];
        figures.map(|(name, value)| (name.to_owned(), value)).into()
    }
}

/// The readings of each row, round by round.
#[derive(Default)]
pub struct Table(Vec<(String, Vec<Reading>)>);

impl Table {
    pub fn add(&mut self, row: &str, reading: Reading) {
        match self.0.iter_mut().find(|(name, _)| name == row) {
            Some((_, readings)) => readings.push(reading),
            None => self.0.push((row.into(), vec![reading])),
        }
    }

    pub fn sort_by_key<K: Ord>(&mut self, key: impl Fn(&str) -> K) {
        self.0.sort_by_key(|(row, _)| key(row));
    }

    fn sorted(&self, row: &str, figure: &str) -> Vec<f64> {
        let (_, readings) = self.0.iter().find(|(name, _)| name == row).unwrap();
        let mut values: Vec<f64> = readings
            .iter()
            .filter_map(|it| it.get(figure).copied())
            .collect();
        values.sort_by(f64::total_cmp);
        values
    }

    pub fn median(&self, row: &str, figure: &str) -> f64 {
        let values = self.sorted(row, figure);
        values[values.len() / 2]
    }

    /// Prints Markdown. A column is a heading, a figure, and a factor for its unit.
    pub fn print(&self, title: &str, columns: &[(&str, &str, f64)]) {
        let mut headings = vec![title];
        headings.extend(columns.iter().map(|(heading, ..)| heading));
        let rows = self.0.iter().map(|(row, _)| {
            let cells = columns
                .iter()
                .map(|(_, figure, factor)| self.cell(row, figure, *factor));
            std::iter::once(row.clone()).chain(cells).collect()
        });
        page::table(&headings, rows);
    }

    /// It is empty for a figure that the row does not have.
    fn cell(&self, row: &str, figure: &str, factor: f64) -> String {
        let values = self.sorted(row, figure);
        let values: Vec<String> = values.iter().map(|it| short(it * factor)).collect();
        match &values[..] {
            [] => String::new(),
            [least, .., most] if least != most => {
                format!("{} ({least}–{most})", values[values.len() / 2])
            }
            [only, ..] => only.clone(),
        }
    }

    pub fn print_ratio(&self, figure: &str, larger: &str, smaller: &str) {
        println!(
            "- {figure}: {larger} / {smaller} = {}",
            short(self.median(larger, figure) / self.median(smaller, figure))
        );
    }
}

/// Three digits, or a whole number.
pub fn short(value: f64) -> String {
    let decimals = if value.fract() == 0.0 {
        0.0
    } else {
        2.0 - value.log10().floor()
    };
    format!("{value:.*}", decimals.clamp(0.0, 4.0) as usize)
}
