//! The program behind `scripts/check-upgrade`. Its arguments are the examples that the release has.

mod program;
mod world;

use program::{Program, Replica, Version};
use serde_json::json;
use support::{consul::Agent, hnc};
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
    for (name, args) in commands.into_iter().filter(|(name, _)| is_released(name)) {
        let program = Program::install(name, args, &world.ops, &agent.address).await;
        programs.push((program, None));
    }

    let mut last_name = None;
    for (version, name) in TURNS {
        let before = world.uids().await;
        for (program, replica) in &mut programs {
            *replica = Some(program.replace(replica.take(), version, name).await);
        }
        world.change(last_name, name).await;

        let after = world.uids().await;
        let mut removed = 0;
        for (object, uid) in &before {
            if last_name.is_some_and(|name| object.contains(name)) {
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
        println!(
            "{version:?}: kept {kept} objects, removed the {removed} that were no longer wanted, \
             and made {made}"
        );
        last_name = Some(name);
    }
    for replica in programs.into_iter().filter_map(|(_, replica)| replica) {
        replica.stop().await;
    }
    println!("Both ways, nothing was replaced, and the printed Roles were enough.");
}
