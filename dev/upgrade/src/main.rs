//! The program behind `scripts/check-upgrade`. Its arguments are the examples that the release has.

mod program;
mod world;

use std::collections::BTreeMap;

use program::{Program, Replica, Version};
use serde_json::json;
use support::{consul::Agent, eventually, hnc};
use world::World;

/// Who runs, and the name of what it makes for the next one to remove. Each name is also a process
/// class of FoundationDB.
const TURNS: [(Version, &str); 3] = [
    (Version::Released, "stateless"),
    (Version::Current, "proxy"),
    (Version::Released, "resolution"),
];

#[tokio::main]
async fn main() {
    let plane = hnc::plane().await;
    let agent = Agent::dev(json!({})).await;
    let examples: Vec<String> = std::env::args().skip(1).collect();
    let is_released = |name: &str| examples.iter().any(|it| it == name);
    let mut world = World::new(&plane, &agent, is_released("app_operator")).await;

    let method = &world.mesh.methods[0];
    let commands: [(_, &[&str]); 4] = [
        (
            "consul_tokens",
            &[
                "--namespace",
                "shop",
                "--grace",
                "0",
                "--auth-method",
                method,
            ],
        ),
        ("fdb_config", &["--namespace", "db", "--grace", "0"]),
        ("propagate_rbac", &[]),
        ("app_operator", &["--namespace", "apps"]),
    ];
    let mut programs: Vec<(Program, Option<Replica>)> = Vec::new();
    // These are the same programs, with accounts that have no Role yet.
    let mut ungranted = Vec::new();
    for (name, args) in commands.into_iter().filter(|(name, _)| is_released(name)) {
        let install = || Program::install(name, args, &world.ops, &agent.address);
        programs.push((install().await, None));
        ungranted.push(install().await);
    }

    let mut last_name = None;
    for (version, name) in TURNS {
        let before = world.uids().await;
        for (program, replica) in &mut programs {
            *replica = Some(program.replace(replica.take(), version, name).await);
        }
        world.change(last_name, name).await;

        println!(
            "{version:?}: {}",
            compare(&before, &world.uids().await, last_name)
        );
        last_name = Some(name);
    }
    println!("Both ways, nothing was replaced, and the printed Roles were enough.");

    let (before, name) = (world.uids().await, "log");
    let mut replicas = Vec::new();
    for (program, (_, old)) in ungranted.iter().zip(programs) {
        replicas.push(program.replace_without_new_roles(old, name).await);
    }
    compare(&before, &world.uids().await, None);
    for (program, replica) in ungranted.iter().zip(&replicas) {
        program.grant(Version::Current, name).await;
        eventually("the new Roles make it ready", async || {
            replica.is_ready().await
        })
        .await;
    }
    world.change(last_name, name).await;
    println!(
        "With the new Roles applied late: {}",
        compare(&before, &world.uids().await, last_name)
    );
}

/// Checks that the objects called `unwanted` have gone, and that every other object has kept its UID.
fn compare(
    before: &BTreeMap<String, String>,
    after: &BTreeMap<String, String>,
    unwanted: Option<&str>,
) -> String {
    let mut removed = 0;
    for (object, uid) in before {
        if unwanted.is_some_and(|name| object.contains(name)) {
            assert_eq!(after.get(object), None, "{object} was not removed");
            removed += 1;
        } else {
            assert_eq!(
                after.get(object),
                Some(uid),
                "{object} was deleted or replaced"
            );
        }
    }
    let kept = before.len() - removed;
    let made = after.len() - kept;
    format!(
        "kept {kept} objects, removed the {removed} that were no longer wanted, and made {made}"
    )
}
