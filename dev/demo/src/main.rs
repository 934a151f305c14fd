//! The program behind `scripts/demo`.

mod children;
mod inputs;
mod keys;
mod login;
mod rbac;
mod roles;
mod tokens;
mod vault;

use std::process::ExitCode;

use anyhow::{Result, bail};
use kube_steady::testing::ControlPlane;

const SCENES: [(&str, &str); 8] = [
    ("children", "An operator whose caches lag"),
    ("inputs", "Children that come from a second kind"),
    ("tokens", "Revoking the tokens of pods that are gone"),
    ("vault", "Two clusters share a Vault"),
    ("rbac", "A cached read without the right to list"),
    ("login", "The first call after a login"),
    ("keys", "Turning TLS off under running pods"),
    ("roles", "A propagator restarts"),
];

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = play(&std::env::args().skip(1).collect::<Vec<_>>()).await else {
        return ExitCode::SUCCESS;
    };
    eprintln!("\nFAILED: {error:#}");
    ExitCode::FAILURE
}

async fn play(chosen: &[String]) -> Result<()> {
    if let Some(unknown) = chosen
        .iter()
        .find(|it| !SCENES.iter().any(|(name, _)| name == it))
    {
        bail!(
            "there is no scene {unknown:?}; there are {}",
            SCENES.map(|(name, _)| name).join(", ")
        );
    }
    step("starting etcd and kube-apiserver on loopback");
    let plane = ControlPlane::start().await?;
    for (name, title) in SCENES
        .into_iter()
        .filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|it| it == name))
    {
        println!("\n== {title}");
        match name {
            "children" => children::play(&plane).await,
            "inputs" => inputs::play(&plane).await,
            "tokens" => tokens::play(&plane).await,
            "vault" => vault::play(&plane).await,
            "rbac" => rbac::play(&plane).await,
            "login" => login::play(&plane).await,
            "keys" => keys::play(&plane).await,
            _ => roles::play(&plane).await,
        }?;
    }
    println!("\nEvery scene ended as it should. The servers are stopped, and their files removed.");
    Ok(())
}

fn step(what: impl std::fmt::Display) {
    println!("   {what}");
}

fn quote(text: impl std::fmt::Display) {
    text.to_string()
        .lines()
        .for_each(|line| println!("     | {line}"));
}

fn side_by_side(rows: &[(&str, String, String)]) {
    println!("\n   {:<34}{:>14}{:>14}", "", "naive", "kube-steady");
    rows.iter()
        .for_each(|(what, naive, ours)| println!("   {what:<34}{naive:>14}{ours:>14}"));
}
