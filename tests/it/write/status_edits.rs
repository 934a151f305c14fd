//! Edits of a status through its own Rust type, on a CRD with the schema that the type derives.

use kube::{CustomResource, CustomResourceExt, api::Patch};
use kube_steady::write::{StatusUpdate, StatusWriter};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use support::Cluster;

#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(
    group = "write.example.test",
    version = "v1",
    kind = "Ring",
    namespaced,
    status = "RingStatus"
)]
struct RingSpec {}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
struct RingStatus {
    ready: i32,
    members: Vec<String>,
    peers: Option<Vec<String>>,
    #[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
    generations: Option<Generations>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
struct Generations {
    ours: Option<i32>,
}

async fn cluster() -> Cluster<'static> {
    let cluster = Cluster::shared().await;
    cluster
        .plane
        .apply(&json!(Ring::crd()).to_string())
        .await
        .unwrap();
    cluster.create::<Ring>("a", json!({"spec": {}})).await;
    cluster
}

/// Makes the edit in a process that has just started. It gives the stored status, and the number of requests.
async fn edit(cluster: &Cluster<'_>, edit: fn(&mut RingStatus)) -> (Value, usize) {
    let (faults, client) = cluster.faulty();
    let ring: Ring = cluster.get("a").await.unwrap();
    StatusWriter::new(client)
        .set(&ring, StatusUpdate::new().edit(edit))
        .await
        .unwrap();
    let path = format!(
        "/apis/write.example.test/v1/namespaces/{}/rings/a",
        cluster.ns
    );
    let stored: Value = cluster
        .client
        .request(http::Request::get(path).body(Vec::new()).unwrap())
        .await
        .unwrap();
    (stored["status"].clone(), faults.requests().len())
}

#[tokio::test]
async fn an_empty_list_is_written_once_and_can_be_removed() {
    let cluster = cluster().await;
    let empty = json!({"ready": 0, "members": [], "peers": []});
    assert_eq!(
        edit(&cluster, |it| it.peers = Some(Vec::new())).await,
        (empty.clone(), 1)
    );
    assert_eq!(
        edit(&cluster, |it| it.peers = Some(Vec::new())).await,
        (empty, 0)
    );
    assert_eq!(
        edit(&cluster, |it| it.peers = None).await,
        (json!({"ready": 0, "members": []}), 1)
    );
}

#[tokio::test]
async fn a_nested_field_that_the_type_does_not_know_stays() {
    let cluster = cluster().await;
    let theirs = json!({"status": {"ready": 1, "members": [], "generations": {"theirs": 7}}});
    cluster
        .api::<Ring>()
        .patch_status("a", &Default::default(), &Patch::Merge(theirs))
        .await
        .unwrap();
    let (status, _) = edit(&cluster, |it| {
        it.generations = Some(Generations { ours: Some(2) })
    })
    .await;
    assert_eq!(status["generations"], json!({"ours": 2, "theirs": 7}));
    let (status, _) = edit(&cluster, |it| it.generations = Some(Generations::default())).await;
    assert_eq!(status["generations"], json!({"theirs": 7}));
}
