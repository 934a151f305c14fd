//! How many token lists are fetched, and how large one may be.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use kube_steady::{Reason, tokens::Token};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::*;

/// A Consul from 1.15 on, that can find no token to delete. `listed` gives the numbers of the
/// tokens in its `n`th list, or `None` once the caller's own token has been revoked.
async fn finding_nothing(
    listed: impl Fn(usize) -> Option<std::ops::Range<usize>> + Send + Sync + 'static,
) -> (Server, Arc<AtomicUsize>) {
    let lists = Arc::new(AtomicUsize::new(0));
    let counter = lists.clone();
    let token = |n: usize| {
        let description = description(&format!("shop/web-{n}"));
        json!({"AccessorID": accessor(n), "AuthMethod": "k8s", "Description": description})
    };
    let server = stand_in(move |request| {
        let answer = match request.uri().path() {
            "/v1/acl/tokens" => match listed(counter.fetch_add(1, SeqCst)) {
                Some(numbers) => (200, Value::from_iter(numbers.map(token)).to_string()),
                None => (403, "ACL not found".into()),
            },
            "/v1/acl/auth-method/k8s" => (200, json!({"Name": "k8s"}).to_string()),
            _ => (404, "Cannot find token to delete".into()),
        };
        std::future::ready(answer)
    });
    (server.await, lists)
}

#[tokio::test]
async fn revokes_that_find_no_token_share_one_list() {
    let (server, lists) = finding_nothing(|n| Some(if n == 0 { 0..200 } else { 0..0 })).await;
    let reaper = reaper_of(client_of(&server).tokens(["k8s"]));
    assert_eq!(reaper.sweep().await.unwrap().changed(), 200);
    assert_eq!(lists.load(SeqCst), 2);
}

#[tokio::test]
async fn a_shared_list_says_nothing_of_a_token_that_may_be_newer_than_it() {
    for list_again in [false, true] {
        let (server, _) = finding_nothing(move |n| match n {
            0 => Some(0..1),
            1 => Some(0..0),
            2 if list_again => Some(1..2),
            _ => None,
        })
        .await;
        let store = client_of(&server).tokens(["k8s"]);
        let first = store.list().await.unwrap();
        store.revoke(&first[0]).await.unwrap();
        if list_again {
            store.list().await.unwrap();
        }
        let newer = store.revoke(&Token::new(accessor(1), None)).await;
        assert_eq!(newer.unwrap_err().kind(), ErrorKind::Unauthenticated);
    }
}

#[tokio::test]
async fn a_token_that_went_after_the_shared_list_gets_a_new_one() {
    let (server, lists) = finding_nothing(|n| Some(n..2)).await;
    let store = client_of(&server).tokens(["k8s"]);
    for token in store.list().await.unwrap() {
        store.revoke(&token).await.unwrap();
    }
    assert_eq!(lists.load(SeqCst), 3);
}

#[tokio::test]
async fn revokes_that_reach_the_wrong_datacenter_are_not_all_sent() {
    let (server, lists) = finding_nothing(|_| Some(0..200)).await;
    let builder = Consul::builder(server.address.to_string());
    let store = builder.datacenter("dc2").build().unwrap().tokens(["k8s"]);
    let error = reaper_of(store).sweep().await.unwrap_err();
    assert!(
        error.message().contains(r#"use an agent in "dc2""#),
        "{error}"
    );
    assert_eq!(error.report().unwrap().count(Reason::Failed), 200);
    // The reaper stops after eight such errors. By then it has begun at most 16 + 7 revokes, and they
    // share a few lists. All 200 would take at least 13.
    let lists = lists.load(SeqCst);
    assert!(lists < 13, "{lists}");
}

/// Lists from a server whose answer is `start`, and then `piece` until the client hangs up.
async fn endless_list(start: &str, piece: &str) -> kube_steady::Error {
    // A client that reads this much is not going to stop.
    const GIVE_UP_AFTER: usize = 64 << 20;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let builder = Consul::builder(listener.local_addr().unwrap().to_string());
    let consul = builder.timeout(support::LONG).build().unwrap();
    let head = format!("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{start}");
    let chunk = piece.repeat(10_000);
    tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await?;
        let _request = stream.read(&mut [0; 4096]).await?;
        stream.write_all(head.as_bytes()).await?;
        for _ in 0..GIVE_UP_AFTER / chunk.len() {
            stream.write_all(chunk.as_bytes()).await?;
        }
        std::io::Result::Ok(())
    });
    consul.tokens(["k8s"]).list().await.unwrap_err()
}

#[tokio::test]
async fn a_list_is_refused_as_soon_as_it_passes_a_million_tokens() {
    let error = endless_list("[", r#"{"AccessorID":"a"},"#).await;
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    assert!(error.message().contains("1000000 tokens"), "{error}");
}

#[tokio::test]
async fn a_token_with_no_end_is_refused() {
    let error = endless_list(r#"[{"Description":""#, "x").await;
    assert!(error.message().contains("larger than the limit"), "{error}");
}
