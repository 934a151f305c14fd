use serde_json::{Value, json};

use super::*;

/// A pod spec with one volume, which an ephemeral container mounts.
fn spec(volume: &Value, mut mount: Value) -> Spec {
    let mut volume = volume.clone();
    volume["name"] = "v".into();
    mount["name"] = "v".into();
    let spec = json!({"volumes": [volume], "ephemeralContainers": [{"volumeMounts": [mount]}]});
    serde_json::from_value(spec).unwrap()
}

fn held(volume: &Value, mount: Value) -> Vec<String> {
    spec(volume, mount)
        .references()
        .iter()
        .map(|it| format!("{} {} {} {:?}", it.kind, it.name, it.key, it.need))
        .collect()
}

#[test]
fn a_sub_path_holds_the_keys_at_or_below_it() {
    let items = json!([{"key": "a", "path": "tls/a.pem"}, {"key": "b", "path": "tlsx"}]);
    let optional = &json!({"secret": {"secretName": "s", "optional": true, "items": items}});
    assert_eq!(
        held(optional, json!({"subPath": "./tls/"})),
        ["Secret s a SubPath"]
    );
    assert_eq!(
        held(optional, json!({"subPathExpr": "tlsx"})),
        ["Secret s b SubPath"]
    );
    assert_eq!(
        held(optional, json!({"subPathExpr": "$(X)"})),
        ["Secret s a SubPath", "Secret s b SubPath"]
    );

    let whole = &json!({"configMap": {"name": "c"}});
    assert_eq!(
        held(whole, json!({"subPath": "..data/a"})),
        ["ConfigMap c a SubPath"]
    );
    assert_eq!(
        held(whole, json!({"subPathExpr": "$(X).conf"})),
        ["ConfigMap c * SubPath"]
    );
    assert!(held(whole, json!({"subPath": "."})).is_empty());
    assert!(held(&json!({"projected": {"sources": null}}), json!({})).is_empty());
}

#[test]
fn a_key_is_mounted_only_where_its_file_shows() {
    let mounts = |volume: &Value, mount| spec(volume, mount).mounts("ConfigMap", "c", "a");
    let whole = &json!({"configMap": {"name": "c"}});
    assert!(mounts(whole, json!({})));
    assert!(mounts(whole, json!({"subPath": "a"})));
    assert!(!mounts(whole, json!({"subPath": "b"})));
    assert!(!mounts(whole, json!({"subPathExpr": "$(X)"})));

    let listing = |key: &str| {
        let source = json!({"configMap": {"name": "c", "items": [{"key": key, "path": "p"}]}});
        json!({"projected": {"sources": [source]}})
    };
    assert!(mounts(&listing("a"), json!({})));
    assert!(!mounts(&listing("b"), json!({})));
    assert!(!mounts(&json!({"configMap": {"name": "d"}}), json!({})));
    assert!(!mounts(&json!({"secret": {"secretName": "c"}}), json!({})));
}
