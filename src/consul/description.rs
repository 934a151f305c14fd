//! Finds the pod in the description that Consul gives a token at login.

use std::borrow::Cow;

use serde::Deserialize;

use crate::{pods::PodRef, tokens::uuid::with_uid_if_uuid};

pub(crate) const PREFIX: &str = "token created via login: ";

/// The meta of a login. The client that logs in chooses the meta, so a duplicate field is rejected
/// as ambiguous.
#[derive(Deserialize)]
struct LoginMeta<'a> {
    #[serde(borrow)]
    pod: Cow<'a, str>,
    #[serde(borrow, default, rename = "pod-uid")]
    uid: Cow<'a, str>,
}

pub(crate) fn pod(description: &str) -> Option<PodRef> {
    let json = description.strip_prefix(PREFIX)?;
    // serde would also read a struct from an array.
    if !json.starts_with('{') {
        return None;
    }
    let meta: LoginMeta<'_> = serde_json::from_str(json).ok()?;
    let (namespace, name) = meta.pod.split_once('/')?;
    let pod = PodRef::new(namespace, name).ok()?;
    Some(with_uid_if_uuid(pod, &meta.uid))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::internal::properties::{check_description, seeded};

    const UID: &str = "0b5e6c0e-3c1f-4f0a-9c55-6f1d2f0f7a11";

    fn of(meta: serde_json::Value) -> Option<PodRef> {
        pod(&format!("{PREFIX}{meta}"))
    }

    #[test]
    fn reads_the_forms_of_consul_k8s() {
        let web = PodRef::new("shop", "web-0").unwrap();
        assert_eq!(of(json!({"pod": "shop/web-0"})), Some(web.clone()));
        assert_eq!(
            of(json!({"pod": "shop/web-0", "pod-uid": UID})),
            Some(web.clone().with_uid(UID))
        );
        assert_eq!(
            of(json!({"component": "mesh-gateway", "pod": "shop/web-0"})),
            Some(web)
        );
        assert_eq!(of(json!({"component": "connect-injector"})), None);
        assert_eq!(of(json!({"gateway": "shop/edge"})), None);
        assert_eq!(of(json!({"pod": "shop/"})), None);
        assert_eq!(pod("token created via login"), None);
    }

    #[test]
    fn a_uid_that_is_no_uuid_leaves_only_the_name() {
        for uid in [
            "",
            "$(POD_UID)",
            "unknown",
            "0b5e6c0e3c1f4f0a9c556f1d2f0f7a11",
            &UID.replace('-', "0"),
            &UID.replace('0', "g"),
        ] {
            assert_eq!(
                of(json!({"pod": "a/b", "pod-uid": uid})).unwrap().uid(),
                None,
                "{uid}"
            );
        }
        assert_eq!(
            of(json!({"pod": "a/b", "pod-uid": UID.to_uppercase()}))
                .unwrap()
                .uid(),
            Some(UID)
        );
    }

    #[test]
    fn refuses_impossible_pods() {
        for text in [
            "b",
            "/b",
            "a/b/c",
            "a/../b",
            "a/..",
            "a/b?watch=1",
            "A/b",
            "a/b ",
        ] {
            assert_eq!(of(json!({"pod": text})), None, "{text}");
        }
        assert_eq!(of(json!(["a/b"])), None);
        assert_eq!(
            pod(&format!(r#"{PREFIX}{{"pod":"a/b","pod":"c/d"}}"#)),
            None
        );
        assert_eq!(pod(r#"my notes: {"pod":"a/b"}"#), None);
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn accepts_only_a_pod_that_the_meta_names(
            meta in r#"[\[{]("(pod|pod-uid|x)":"[ab/.?\\"-]{0,5}",?){0,3}[\]}].?"#,
        ) {
            check_description(format!("{PREFIX}{meta}").as_bytes());
        }
    }
}
