//! From 10,000 to 100,000 pods and tokens, on a server that replays recorded answers under new names.

use bytes::Bytes;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use support::{
    consul::{Agent, Mesh, jwt},
    net::{Server, serve},
};

use crate::{fixture::Fixture, meter::Table, subject::Subject};

pub async fn compare(fixture: &Fixture) {
    let (agent, home, pod) = (
        Agent::dev(json!({})).await,
        &fixture.namespaces[0],
        &fixture.pods[0],
    );
    let mesh = Mesh::new(&agent, home, 1).await;
    let accessor = mesh
        .login(
            &jwt(home, None).await,
            json!({"pod": pod.to_string(), "pod-uid": pod.uid()}),
        )
        .await
        .0;
    let token = agent
        .call(
            "GET",
            &format!("/v1/acl/tokens?authmethod={}", mesh.methods[0]),
            None,
        )
        .await[0]
        .to_string();
    let metadata = json!(home.api::<Pod>().get_metadata(pod.name()).await.unwrap()).to_string();
    let nth = |recorded: &str, n: usize| {
        let renamed = recorded
            .replace(pod.name(), &format!("app-7d9f8c6b5-{n:08}"))
            .replace(pod.namespace(), &format!("team-{}", n / 500));
        [pod.uid().unwrap(), &accessor]
            .iter()
            .fold(renamed, |text, id| {
                text.replace(id, &format!("{}{n:012x}", &id[..24]))
            })
    };

    let [mut sync, mut sweep] = <[Table; 2]>::default();
    let counts = [1, 3, 10].map(|times| times * fixture.size.pods());
    for count in counts {
        let joined = |recorded: &str, range: std::ops::Range<usize>| {
            range
                .map(|n| nth(recorded, n))
                .collect::<Vec<_>>()
                .join(",")
        };
        let page = |start: usize| {
            let list = json!({"resourceVersion": "1", "continue": if start + 500 < count { (start / 500 + 1).to_string() } else { String::new() }});
            format!(
                r#"{{"kind":"PartialObjectMetadataList","metadata":{list},"items":[{}]}}"#,
                joined(&metadata, start..count.min(start + 500))
            )
            .into()
        };
        let server = replay(
            (0..count).step_by(500).map(page).collect(),
            format!("[{}]", joined(&token, 0..count)).into(),
        )
        .await;
        let setup: Value = json!({"url": format!("http://{}", server.address), "consul": server.address, "method": mesh.methods[0]});
        for _ in 0..fixture.size.rounds {
            let mut subject = Subject::start("passes", &setup);
            sync.add(&count.to_string(), subject.ask("inventory").await);
            let reading = subject.ask("sweep").await;
            assert_eq!(reading["gets"], 0.0);
            sweep.add(&count.to_string(), reading);
        }
    }
    for (table, title) in [(sync, "Pods in `Pods`"), (sweep, "Tokens in one sweep")] {
        table.print(
            title,
            &[
                ("CPU ms", "cpu", 1e3),
                ("Wall ms", "wall", 1e3),
                ("Peak MiB", "peak", 1.0),
            ],
        );
        ["cpu", "wall", "peak"].iter().for_each(|figure| {
            table.print_ratio(figure, &counts[2].to_string(), &counts[0].to_string())
        });
    }
}

async fn replay(pages: Vec<Bytes>, tokens: Bytes) -> Server {
    serve(move |request| {
        let uri = request.uri().to_string();
        let page = uri
            .split_once("continue=")
            .map_or(0, |(_, page)| page.parse().unwrap());
        let body = (!uri.contains("watch=true")).then(|| {
            if uri.starts_with("/v1/acl") {
                &tokens
            } else {
                &pages[page]
            }
            .clone()
        });
        std::future::ready((200, body))
    })
    .await
}
