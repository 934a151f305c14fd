use proptest::prelude::*;
use serde_json::{Value, json};

use super::{event::WatchEvent, lines::Lines, page::*};
use crate::internal::properties::{check_page, check_watch, read_page, seeded};

const SMALL: PageLimits = PageLimits {
    object: 200,
    page: 2000,
    items: 5,
    batch: 1,
};

fn object(name: &str, payload: impl Into<Value>) -> Value {
    json!({"metadata": {"name": name, "resourceVersion": "1"}, "data": payload.into()})
}

/// An object that has the payload in its `managedFields` too, and under a name that needs escapes.
fn managed(payload: Value) -> Value {
    json!({"metadata": {"managedFields": [payload], "name": "a", "resourceVersion": "1"}, "\"": payload})
}

fn list(items: impl Into<Value>) -> String {
    json!({"kind": "PodList", "metadata": {"resourceVersion": "7", "continue": "next"}, "items": items.into()}).to_string()
}

fn read(page: &str) -> Result<usize, String> {
    read_page(page.as_bytes(), 7, SMALL).map(|(_, items)| items.len())
}

#[test]
fn reads_items_and_the_place_to_go_on() {
    let (meta, items) = read_page(
        list([object("a", "]}\"{"), object("b", -1.5e10)]).as_bytes(),
        1,
        SMALL,
    )
    .unwrap();
    assert_eq!(
        meta,
        ListMeta {
            resource_version: "7".into(),
            next: Some("next".into())
        }
    );
    assert_eq!(items[0], object("a", "]}\"{").to_string().as_bytes());
    assert_eq!(
        (read(&list(Value::Null)), read(&list(json!([])))),
        (Ok(0), Ok(0))
    );
}

#[test]
fn nothing_but_a_whole_list_passes_for_one() {
    let page = list([object("a", 1)]);
    for cut in 0..page.len() {
        assert!(read(&page[..cut]).is_err(), "{}", &page[..cut]);
    }
    for body in [
        "{}",
        "[]",
        "<html>ok</html>",
        r#"{"metadata":{"resourceVersion":"1"},"items":[]}"#,
        r#"{"kind":"Pod","metadata":{"resourceVersion":"1"}}"#,
        r#"{"kind":"Status","metadata":{"resourceVersion":"1"},"items":[]}"#,
        &list([json!({"metadata": {}})]),
        &page.replace(r#""data":1"#, r#""metadata":{"name":"b"}"#),
        &format!("{page}x"),
    ] {
        assert!(read(body).is_err(), "{body}");
    }
}

#[test]
fn refuses_what_is_past_a_limit() {
    assert!(
        read(&list([object("a", "x".repeat(500))]))
            .unwrap_err()
            .contains("an object is larger")
    );
    assert_eq!(read(&list(vec![object("a", 1); 5])), Ok(5));
    assert!(
        read(&list(vec![object("a", 1); 6]))
            .unwrap_err()
            .contains("5 items")
    );
    let endless = format!("{{{}", r#""x":"y","#.repeat(1000));
    assert!(read(&endless).unwrap_err().contains("a page is larger"));

    let mut lines = Lines::default();
    let pushed = (0..100).try_for_each(|_| {
        lines
            .push(&[b'x'; 10], 200)
            .map(|()| assert!(!lines.has_line()))
    });
    assert!(pushed.unwrap_err().contains("limit of 200"));
}

#[test]
fn knows_each_kind_of_event() {
    let parse = |kind: &str, object: Value| {
        format!(
            "{:?}",
            WatchEvent::parse(
                json!({"type": kind, "object": object})
                    .to_string()
                    .as_bytes()
            )
        )
    };
    assert!(parse("ADDED", object("a", 1)).starts_with("Ok(Applied"));
    assert!(parse("MODIFIED", object("a", 1)).starts_with("Ok(Applied"));
    assert!(parse("DELETED", object("a", 1)).starts_with("Ok(Deleted"));
    assert!(parse("BOOKMARK", object("", 1)).starts_with("Ok(Bookmark"));
    assert!(parse("ERROR", json!({"kind": "Status"})).starts_with("Ok(Error"));
    assert!(parse("RENAMED", object("a", 1)).starts_with("Err"));
    assert!(parse("DELETED", object("", 1)).starts_with("Err"));
    assert!(parse("ADDED", json!({"metadata": {"name": "a"}})).starts_with("Ok(Applied"));
    assert!(parse("BOOKMARK", json!({"metadata": {}})).starts_with("Err"));
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<f32>().prop_map(Value::from),
        r#"[\[\]}"\\\né,]{0,4}"#.prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 8, 3, |inner| {
        let map = prop::collection::btree_map("items|metadata|name", inner.clone(), 0..3)
            .prop_map(|it| json!(it));
        prop_oneof![
            prop::collection::vec(inner, 0..3).prop_map(Value::from),
            map
        ]
    })
}

fn damaged(text: String, damage: Option<(prop::sample::Index, u8)>) -> Vec<u8> {
    let mut bytes = text.into_bytes();
    if let Some((at, byte)) = damage {
        *at.get_mut(&mut bytes) = byte;
    }
    bytes
}

fn any_damage() -> impl Strategy<Value = Option<(prop::sample::Index, u8)>> {
    prop::option::of((
        any::<prop::sample::Index>(),
        prop::sample::select(b"{}[]\",: \n1\\\xff".to_vec()),
    ))
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_page_reads_alike_however_it_is_cut(payloads in prop::collection::vec(any_json(), 0..4), chunk in 1..40usize, damage in any_damage()) {
        let page = list(payloads.iter().cloned().map(managed).collect::<Vec<_>>());
        prop_assert_eq!(read_page(page.as_bytes(), chunk, PageLimits { batch: 1, ..PageLimits::DEFAULT }).unwrap().1.len(), payloads.len());
        check_page(&damaged(page, damage), chunk);
    }

    #[test]
    fn a_watch_reads_alike_however_it_is_cut(payloads in prop::collection::vec(any_json(), 1..4), chunk in 1..40usize, damage in any_damage()) {
        let lines = payloads.into_iter().map(|it| format!("{}\n", json!({"type": "DELETED", "object": managed(it)})));
        check_watch(&damaged(lines.collect(), damage), chunk);
    }
}
