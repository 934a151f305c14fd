//! How long a schedule of the example `app_operator` takes.

use std::time::Instant;

use anyhow::Result;
use kube_steady::testing::{ControlPlane, Disruption, Explorer};
use support::apps;

/// The disruptions that the figures in the documentation are for.
const DISRUPTIONS: [Disruption; 6] = [
    Disruption::Lag,
    Disruption::Coalesce,
    Disruption::Crash,
    Disruption::CrashAfter,
    Disruption::LostReply,
    Disruption::ServerError,
];

/// Explores once, and prints the time. That includes the clean runs, and not the start of the servers.
pub async fn measure(has_nodes: bool, verbose: bool) -> Result<()> {
    let plane = if has_nodes {
        ControlPlane::start_with_nodes().await?
    } else {
        ControlPlane::start().await?
    };
    let explorer = Explorer::new(apps::steps(&plane, apps::run).await).disruptions(DISRUPTIONS);
    let started = Instant::now();
    let explorer = explorer.keep_going().progress(move |line| {
        if verbose {
            eprintln!("{:.1?} {line}", started.elapsed());
        }
    });
    let exploration = explorer.run().await?;
    let seconds = started.elapsed().as_secs_f64();
    let each = seconds / exploration.schedules() as f64;
    println!("{exploration}\n{seconds:.1} s, or {each:.2} s for each schedule that passed");
    Ok(())
}
