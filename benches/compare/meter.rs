//! Measures a process, and sums up the rounds.

use std::{collections::BTreeMap, time::Instant};

use kube_steady::testing::Faults;
use rustix::time::{ClockId, clock_gettime};

/// Figures by name.
pub type Reading = BTreeMap<String, f64>;

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn mebibytes(field: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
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
            ("peak", mebibytes("VmHWM:")),
            ("steady", mebibytes("VmRSS:")),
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

    fn sorted(&self, row: &str, figure: &str) -> Vec<f64> {
        let (_, readings) = self.0.iter().find(|(name, _)| name == row).unwrap();
        let mut values: Vec<f64> = readings.iter().map(|it| it[figure]).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    pub fn median(&self, row: &str, figure: &str) -> f64 {
        let values = self.sorted(row, figure);
        values[values.len() / 2]
    }

    /// Prints Markdown. A column is a heading, a figure, and a factor for its unit.
    pub fn print(&self, title: &str, columns: &[(&str, &str, f64)]) {
        println!(
            "\n| {title} |{}",
            columns
                .iter()
                .map(|(heading, ..)| format!(" {heading} |"))
                .collect::<String>()
        );
        println!("|---|{}", "---|".repeat(columns.len()));
        for (row, _) in &self.0 {
            let cell = |(_, figure, factor): &(&str, &str, f64)| {
                let values: Vec<String> = self
                    .sorted(row, figure)
                    .iter()
                    .map(|it| short(it * factor))
                    .collect();
                let (least, median, most) = (
                    &values[0],
                    &values[values.len() / 2],
                    &values[values.len() - 1],
                );
                if least == most {
                    format!(" {median} |")
                } else {
                    format!(" {median} ({least}–{most}) |")
                }
            };
            println!("| {row} |{}", columns.iter().map(cell).collect::<String>());
        }
        println!();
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
