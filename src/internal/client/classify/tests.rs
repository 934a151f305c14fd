use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::{
    Access,
    internal::properties::{check_error_response, seeded},
};

const GET_POD: Call<'_> = Call {
    verb: "get",
    group: "",
    resource: "pods",
    namespace: Some("shop"),
    name: Some("web"),
};
const CREATE_BINDING: Call<'_> = Call {
    verb: "create",
    group: RBAC,
    resource: "rolebindings",
    ..GET_POD
};
const DENIAL: &str = r#"pods "web" is forbidden: User "ann \"a\"" cannot get resource "pods" in API group "" in the namespace "shop""#;
const ESCALATION: &str = r#"roles "x" is forbidden: user "ann" (groups=["g"]) is attempting to grant RBAC permissions not currently held:"#;

fn status(code: u16, reason: &str, message: &str, details: Value) -> Vec<u8> {
    json!({"kind": "Status", "code": code, "reason": reason, "message": message, "details": details})
        .to_string()
        .into()
}

fn answer(call: &Call<'_>, code: u16, reason: &str, message: &str, details: Value) -> Error {
    classify(call, code, None, &status(code, reason, message, details))
}

fn meaning(error: Error) -> (ErrorKind, Option<Signal>) {
    (error.kind(), error.signal())
}

#[test]
fn the_authorizers_no_names_the_user_and_the_right() {
    for ending in [
        "",
        r#": RBAC: role.rbac.authorization.k8s.io "x" not found"#,
        ": the webhook says no",
    ] {
        let error = answer(
            &GET_POD,
            403,
            "Forbidden",
            &format!("{DENIAL}{ending}"),
            json!({}),
        );
        assert_eq!(
            error.message(),
            format!(r#"cannot get pods "web" in namespace "shop": forbidden for ann "a"{ending}"#)
        );
        assert_eq!(
            (error.kind(), error.user()),
            (ErrorKind::Forbidden, Some(r#"ann "a""#))
        );
        assert_eq!(
            error.missing_access(),
            [Access::new("", "pods", ["get"]).within("shop")]
        );
    }
}

#[test]
fn a_patch_that_is_refused_with_no_user_named_lacks_create() {
    let patch = Call {
        verb: "patch",
        ..GET_POD
    };
    let create = [Access::new("", "pods", ["create"]).within("shop")];
    for (call, reason, kind, missing) in [
        (&patch, "", ErrorKind::Forbidden, &create[..]),
        (
            &patch,
            r#"RBAC: role "x" not found"#,
            ErrorKind::Forbidden,
            &create,
        ),
        (&patch, "exceeded quota: q", ErrorKind::Rejected, &[]),
        (&GET_POD, "", ErrorKind::Rejected, &[]),
    ] {
        let message = format!(r#"pods "web" is forbidden: {reason}"#);
        let error = answer(call, 403, "Forbidden", &message, json!({}));
        assert_eq!((error.kind(), error.missing_access()), (kind, missing));
        assert!(error.fix().is_none(), "{error}");
    }
}

#[test]
fn no_other_403_suggests_a_role() {
    let terminating = json!({"causes": [{"reason": "NamespaceTerminating"}]});
    let quoting = format!("admission webhook \"w\" denied the request: {DENIAL}");
    for (message, details, expected) in [
        (
            "pods is forbidden: exceeded quota: q",
            json!({}),
            (ErrorKind::Rejected, None),
        ),
        (
            "pods is forbidden: status unknown for quota: q",
            json!({}),
            (ErrorKind::Unavailable, None),
        ),
        (
            "it is being terminated",
            terminating,
            (ErrorKind::Rejected, Some(Signal::NamespaceClosed)),
        ),
        (&quoting, json!({}), (ErrorKind::Rejected, None)),
        (
            &DENIAL.replace("cannot get", "cannot impersonate"),
            json!({}),
            (ErrorKind::Rejected, None),
        ),
        (
            r#"x is forbidden: User "" cannot get resource "pods""#,
            json!({}),
            (ErrorKind::Rejected, None),
        ),
        (ESCALATION, json!({}), (ErrorKind::Rejected, None)),
    ] {
        let error = answer(&GET_POD, 403, "Forbidden", message, details);
        assert!(error.fix().is_none(), "{message}");
        assert_eq!(meaning(error), expected, "{message}");
    }
    let proxy = classify(
        &GET_POD,
        403,
        None,
        b"<html>Bearer hunter2 may not pass</html>",
    );
    assert!(
        proxy.kind() == ErrorKind::Rejected
            && proxy.fix().is_none()
            && !proxy.message().contains("hunter2")
    );
}

#[test]
fn escalation_names_the_verb_that_allows_it() {
    let missing = |resource| {
        let error = answer(
            &Call {
                resource,
                ..CREATE_BINDING
            },
            403,
            "Forbidden",
            ESCALATION,
            json!({}),
        );
        error
            .missing_access()
            .iter()
            .map(|it| format!("{} {}", it.verbs().collect::<String>(), it.resource()))
            .collect::<Vec<_>>()
    };
    assert_eq!(missing("roles"), ["escalate roles"]);
    assert_eq!(missing("rolebindings"), ["bind clusterroles", "bind roles"]);
    assert_eq!(missing("clusterrolebindings"), ["bind clusterroles"]);
}

#[test]
fn absent_takes_a_status_that_names_this_very_object() {
    let not_found = |call: &Call<'_>, details| meaning(answer(call, 404, "NotFound", "", details));
    let not_served = (ErrorKind::NotServed, None);
    assert_eq!(
        not_found(&GET_POD, json!({"kind": "pods", "name": "web"})),
        (ErrorKind::NotFound, Some(Signal::Race))
    );
    for details in [
        json!({}),
        json!({"kind": "pods", "name": "other"}),
        json!({"kind": "services", "name": "web"}),
        json!({"kind": "services", "name": "shop"}),
        json!({"kind": "namespaces", "name": "other"}),
        json!({"kind": "pods", "name": "web", "group": "metrics.k8s.io"}),
        json!({"kind": "pods", "name": "web", "causes": [{"reason": "UnexpectedServerResponse"}]}),
    ] {
        assert_eq!(
            not_found(&GET_POD, details.clone()),
            not_served,
            "{details}"
        );
    }
    assert_eq!(
        meaning(answer(
            &GET_POD,
            404,
            "Other",
            "",
            json!({"kind": "pods", "name": "web"})
        )),
        not_served
    );
    assert_eq!(
        meaning(classify(
            &GET_POD,
            404,
            None,
            br#"{"reason":"NotFound","details":{"kind":"pods","name":"web"}}"#
        )),
        not_served
    );
    assert!(
        classify(&GET_POD, 404, None, b"404 page not found\n")
            .message()
            .ends_with("(404: page not found)")
    );

    let closed = not_found(
        &CREATE_BINDING,
        json!({"kind": "namespaces", "name": "shop"}),
    );
    assert_eq!(closed, (ErrorKind::Rejected, Some(Signal::NamespaceClosed)));
}

#[test]
fn a_binding_of_a_missing_role_is_told_from_a_missing_binding() {
    let details = || json!({"kind": "rolebindings", "group": RBAC, "name": "web"});
    let error = answer(&CREATE_BINDING, 404, "NotFound", "", details());
    assert!(
        error.kind() == ErrorKind::Forbidden && error.message().contains("\"bind\""),
        "{error}"
    );
    assert_eq!(
        answer(
            &Call {
                verb: "get",
                ..CREATE_BINDING
            },
            404,
            "NotFound",
            "",
            details()
        )
        .signal(),
        Some(Signal::Race)
    );
    for other in [
        Call {
            resource: "roles",
            ..CREATE_BINDING
        },
        Call {
            group: "example.test",
            ..CREATE_BINDING
        },
        Call {
            verb: "list",
            name: None,
            ..CREATE_BINDING
        },
    ] {
        assert_eq!(
            answer(&other, 404, "NotFound", "", details()).kind(),
            ErrorKind::NotServed
        );
    }
}

#[test]
fn every_other_code_has_its_kind() {
    use ErrorKind::*;
    for (code, reason, message, expected) in [
        (400, "BadRequest", "bad selector", (Invalid, None)),
        (401, "Unauthorized", "", (Unauthenticated, None)),
        (405, "MethodNotAllowed", "", (NotServed, None)),
        (
            409,
            "AlreadyExists",
            "",
            (AlreadyExists, Some(Signal::Race)),
        ),
        (409, "Conflict", "", (Conflict, None)),
        (410, "Expired", "", (Unavailable, Some(Signal::Expired))),
        (413, "RequestEntityTooLarge", "", (Invalid, None)),
        (418, "", "", (Rejected, None)),
        (422, "Invalid", "field is immutable", (Invalid, None)),
        (
            422,
            "Invalid",
            "ValidatingAdmissionPolicy 'p' with binding 'b' denied request: no",
            (Rejected, None),
        ),
        (
            429,
            "TooManyRequests",
            "",
            (Unavailable, Some(Signal::Throttled)),
        ),
        (500, "InternalError", "", (Unavailable, None)),
        (504, "Timeout", "", (Timeout, None)),
        (
            504,
            "Timeout",
            "Timeout: Too large resource version: 9, current: 1",
            (Unavailable, Some(Signal::Expired)),
        ),
    ] {
        assert_eq!(
            meaning(answer(&GET_POD, code, reason, message, Value::Null)),
            expected,
            "{code} {message}"
        );
        assert_eq!(
            meaning(classify_event(
                &GET_POD,
                &status(code, reason, message, Value::Null)
            )),
            expected
        );
    }
    let cause = json!({"causes": [{"reason": "ResourceVersionTooLarge"}]});
    assert_eq!(
        answer(&GET_POD, 504, "Timeout", "", cause).signal(),
        Some(Signal::Expired)
    );
}

#[test]
fn retry_after_comes_from_the_header_or_the_status_and_is_capped() {
    let delay = |header: Option<u64>, hint: u32| {
        let body = status(429, "", "", json!({"retryAfterSeconds": hint}));
        classify(&GET_POD, 429, header.map(Duration::from_secs), &body)
            .retry_after()
            .map(|it| it.as_secs())
    };
    assert_eq!(
        [
            delay(Some(3), 5),
            delay(None, 5),
            delay(None, 0),
            delay(Some(u64::MAX), 0)
        ],
        [Some(3), Some(5), None, Some(300)]
    );
}

#[test]
fn a_users_own_kube_error_gets_the_same_kinds() {
    let of = |status: Status| Error::from_kube("act", kube_client::Error::Api(status.boxed()));
    let kind = |code, reason, message| of(Status::failure(message, reason).with_code(code)).kind();
    assert_eq!(kind(403, "Forbidden", DENIAL), ErrorKind::Forbidden);
    assert_eq!(
        kind(403, "Forbidden", "exceeded quota"),
        ErrorKind::Rejected
    );
    assert_eq!(kind(409, "Conflict", ""), ErrorKind::Conflict);
    assert_eq!(kind(404, "NotFound", ""), ErrorKind::NotServed);
    let gone = |code| {
        of(serde_json::from_slice(&status(code, "NotFound", "", json!({"name": "web"}))).unwrap())
            .kind()
    };
    assert_eq!(
        (gone(404), gone(500)),
        (ErrorKind::NotFound, ErrorKind::Unavailable)
    );
    let page = of(Status::failure("<html>hunter2", "Failed to parse error data").with_code(502));
    assert_eq!(page.message(), format!("cannot act: 502 {NO_STATUS}"));

    let undecodable =
        kube_client::Error::SerdeError(serde_json::from_str::<u8>("\"hunter2\"").unwrap_err());
    let unbuilt = kube_client::Error::BuildRequest(kube_client::core::request::Error::Validation(
        "no name".into(),
    ));
    let plugin = kube_client::Error::Auth(kube_client::client::AuthError::AuthExec(
        "printed hunter2".into(),
    ));
    let errors = [
        undecodable,
        unbuilt,
        plugin,
        kube_client::Error::Service("reset".into()),
    ]
    .map(|it| Error::from_kube("act", it));
    assert!(
        errors
            .iter()
            .all(|error| !format!("{error:?}").contains("hunter2"))
    );
    assert_eq!(
        errors.map(|it| it.kind()),
        [
            ErrorKind::Invalid,
            ErrorKind::Invalid,
            ErrorKind::Unauthenticated,
            ErrorKind::Unavailable
        ]
    );
}

#[test]
fn a_servers_words_are_cut_short_and_kept_on_one_line() {
    assert_eq!(
        (excerpt(" a\nb ", 3), excerpt("éééé", 3)),
        ("a b".into(), "ééé…".into())
    );
}

#[test]
fn a_decode_failure_quotes_no_value() {
    #[derive(Debug, serde::Deserialize)]
    #[expect(dead_code)]
    struct Sample {
        size: u8,
        data: Option<k8s_openapi::ByteString>,
    }
    let failure = |json: &str| {
        crate::internal::text::decode_failure(&serde_json::from_str::<Sample>(json).unwrap_err())
    };
    assert!(failure(r#"{"size": "hunter2, expected x"}"#).starts_with("expected u8"));
    assert!(failure(r#"{"size": 1, "data": "hunter2!"}"#).starts_with("a value is not valid"));
    assert!(failure("{}").starts_with("missing field `size`"));
    assert!(failure("{").starts_with("EOF"));
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn no_refusal_is_taken_for_more_than_it_says(
        code in prop::sample::select(vec![200u16, 403, 404, 500]),
        message in r#"(x is forbidden: [Uu]ser )?("[a\\"é]{0,3}"?)?( cannot (get|list) resource )?.{0,2}"#,
        reason in "NotFound|Forbidden|",
        kind in "pods|namespaces|",
        name in "a|b|",
    ) {
        check_error_response(code, &status(code, &reason, &message, json!({"kind": kind, "name": name})));
    }
}
