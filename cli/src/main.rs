//! Runs an operator's program under kube-steady's explorer, on a control plane of its own.

mod files;
mod options;

use std::{
    io::{self, Write},
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use kube_steady::testing::{ControlPlane, Counterexample, Explorer, Steps};

use crate::{files::YamlFile, options::Options};

const FINDING: u8 = 1;
/// clap exits with the same code for a wrong command line.
const SETUP_ERROR: u8 = 2;

#[tokio::main]
async fn main() -> ExitCode {
    explore(Options::parse()).await.unwrap_or_else(|error| {
        show(&format!("error: {error:#}"));
        ExitCode::from(SETUP_ERROR)
    })
}

async fn explore(options: Options) -> Result<ExitCode> {
    let step_files = files::read(&options.steps)?;
    let mut crd_files = Vec::new();
    for path in &options.crds {
        crd_files.extend(files::read(path)?);
    }
    for (number, file) in (1..).zip(&step_files) {
        let verb = if file.is_a_delete() {
            "delete"
        } else {
            "apply"
        };
        show(&format!("step {number}: {verb} {}", file.path.display()));
    }

    show("starting a control plane");
    let plane = if options.no_nodes {
        ControlPlane::start().await?
    } else {
        ControlPlane::start_with_nodes().await?
    };
    for YamlFile { path, text } in &crd_files {
        // The error's own text has its causes.
        let applied = plane.apply(text).await.map_err(|error| anyhow!("{error}"));
        applied.with_context(|| format!("cannot apply {}", path.display()))?;
    }

    let mut command = Command::new(&options.command[0]);
    command
        .args(&options.command[1..])
        .envs(options.env.iter().cloned());
    let mut steps = Steps::command(&plane, command);
    for file in step_files {
        steps = if file.is_a_delete() {
            steps.delete(file.text)
        } else {
            steps.apply(file.text)
        };
    }

    show("recording two clean runs");
    let (report, code) = match options
        .configure(Explorer::new(steps).progress(show))
        .run()
        .await
    {
        Ok(exploration) => (exploration.to_string(), ExitCode::SUCCESS),
        Err(error) if error.is_setup_error() => return Err(anyhow!("{}", error.problem())),
        Err(finding) => (describe(&finding)?, ExitCode::from(FINDING)),
    };
    // The exit code tells the result even if nobody reads the report.
    let _ = writeln!(io::stdout(), "{report}");
    Ok(code)
}

/// The findings, and for each a command that replays it.
fn describe(finding: &Counterexample) -> Result<String> {
    let words: Vec<_> = std::env::args_os()
        .map(|it| it.to_string_lossy().into_owned())
        .collect();
    let this_command = shlex::try_join(words.iter().map(String::as_str))?;
    let mut report = format!("{finding}\n\nTo replay:");
    for failure in finding.all() {
        report += &match failure.id() {
            Some(id) => format!(
                "\n  KUBE_STEADY_REPLAY={} {this_command}",
                shlex::try_quote(&id)?
            ),
            None => format!("\n  {this_command}"),
        };
    }
    Ok(report)
}

/// Progress goes to stderr, and a closed stderr does not end the exploration.
fn show(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}
