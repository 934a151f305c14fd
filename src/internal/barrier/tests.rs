use http::{Request, StatusCode};
use serde_json::json;

use super::{reply::Reply, request::WriteRequest};

fn request(method: &str, uri: &str, body: &str) -> Option<WriteRequest> {
    let request = Request::builder()
        .method(method)
        .uri(uri)
        .body(body.to_owned().into());
    WriteRequest::of(&request.unwrap())
}

const PODS: &str = "/api/v1/namespaces/a/pods";
const POD: &str = "/api/v1/namespaces/a/pods/p";

#[test]
fn a_write_is_known_by_its_url_and_its_body() {
    let named = r#"{"metadata": {"name": "p"}}"#;
    for (method, uri, body, expected) in [
        ("POST", PODS, named, r#"pods "p" in a"#),
        ("POST", PODS, r#"{"metadata": {"name": ""}}"#, "pods in a"),
        ("PATCH", &format!("{POD}/status?"), "[]", r#"pods "p" in a"#),
        (
            "PUT",
            "/api/v1/namespaces/a/finalize",
            "",
            r#"namespaces "a""#,
        ),
        (
            "DELETE",
            "/apis/g.io/v1/things/x%3Ay",
            "",
            r#"things "x:y""#,
        ),
    ] {
        let write = request(method, uri, body).unwrap();
        assert_eq!(write.to_string(), format!("our write to {expected}"));
    }
    for (method, uri) in [
        ("GET", POD),
        ("POST", &format!("{POD}/exec")),
        ("POST", "/x"),
    ] {
        assert!(request(method, uri, "").is_none(), "{method} {uri}");
    }
}

#[test]
fn a_status_code_proves_nothing_unless_it_is_a_refusal() {
    for (method, uri, code, expected) in [
        ("PUT", POD, 200, None),
        ("PUT", POD, 403, Some(Reply::Rejected)),
        ("PUT", POD, 404, Some(Reply::Rejected)),
        ("PUT", POD, 409, Some(Reply::Conflict)),
        ("PUT", POD, 408, Some(Reply::Unknown)),
        ("PUT", POD, 504, Some(Reply::Unknown)),
        ("POST", PODS, 409, Some(Reply::Rejected)),
        ("DELETE", POD, 404, Some(Reply::NotFound)),
        ("DELETE", PODS, 200, Some(Reply::Unknown)),
        ("DELETE", PODS, 403, Some(Reply::Unknown)),
        ("DELETE", PODS, 429, Some(Reply::Rejected)),
    ] {
        let status = StatusCode::from_u16(code).unwrap();
        let reply = Reply::from_status(&request(method, uri, "").unwrap(), status);
        assert_eq!(reply, expected, "{method} {uri} {code}");
    }
}

#[test]
fn only_an_object_that_nothing_holds_any_more_is_taken_for_deleted() {
    let object = |more: serde_json::Value| {
        let mut meta = json!({"name": "p", "uid": "u", "resourceVersion": "7"});
        meta.as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        json!({"metadata": meta})
    };
    let stored = Reply::Stored {
        uid: "u".into(),
        name: "p".into(),
        version: "7".into(),
        labels: Default::default(),
    };
    let deleted = Reply::Deleted { uid: "u".into() };
    let status = json!({"kind": "Status", "metadata": {}, "details": {"uid": "u"}});
    let terminating = json!({"deletionTimestamp": "now"});
    let held = json!({"deletionTimestamp": "now", "finalizers": ["f"]});
    let in_grace = json!({"deletionTimestamp": "now", "deletionGracePeriodSeconds": 30});
    for (method, body, expected) in [
        ("PUT", object(json!({})), &stored),
        ("PUT", object(terminating.clone()), &deleted),
        ("PUT", object(held), &stored),
        ("PUT", object(in_grace), &stored),
        (
            "PUT",
            object(json!({"resourceVersion": ""})),
            &Reply::Unknown,
        ),
        ("DELETE", object(json!({})), &deleted),
        ("DELETE", object(terminating), &stored),
        ("DELETE", status.clone(), &deleted),
        ("POST", status, &Reply::Unknown),
        ("PUT", json!("text"), &Reply::Unknown),
    ] {
        let write = request(method, POD, "").unwrap();
        let reply = Reply::from_body(&write, body.to_string().as_bytes());
        assert_eq!(&reply, expected, "{method} {body}");
    }
}
