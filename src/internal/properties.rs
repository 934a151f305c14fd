//! What each of our parsers must do with any input. Seeded property tests and the fuzzer share these.
//! Each panics when its parser accepts something that it should not.
#![allow(missing_docs)]

use serde::de::IgnoredAny;
use serde_json::{Value, value::RawValue};

use crate::{
    ErrorKind,
    internal::{
        client::{Call, classify::classify},
        json::{
            cursor::{Cursor, Meta},
            event::WatchEvent,
            lines::Lines,
            page::{ListMeta, Page, PageLimits},
        },
    },
};

#[cfg(test)]
pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x5eed);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

#[cfg(any(feature = "consul", feature = "vault"))]
pub fn check_address(bytes: &[u8]) {
    use crate::internal::http::{Address, UseTls};
    let text = String::from_utf8_lossy(bytes);
    let Ok(address) = Address::parse("Consul", &text, UseTls::IfNamed) else {
        return;
    };
    let uri: http::Uri = format!("{}/v1/acl/tokens", address.base)
        .parse()
        .expect("a URL");
    assert!(
        uri.path().ends_with("/v1/acl/tokens") && uri.query().is_none(),
        "{uri}"
    );
    let typed = text
        .trim()
        .split_once("://")
        .map_or(text.trim(), |(_, rest)| rest);
    match address.socket {
        Some(path) => assert_eq!(path.to_str(), Some(typed)),
        None => assert_eq!(
            uri.authority().map(|it| it.as_str()),
            typed.split('/').next()
        ),
    }
}

#[cfg(feature = "consul")]
pub fn check_description(bytes: &[u8]) {
    use crate::consul::description::{PREFIX, pod};
    let text = String::from_utf8_lossy(bytes);
    let Some(pod) = pod(&text) else { return };
    let meta = members(text.strip_prefix(PREFIX).expect("the prefix").as_bytes());
    assert_eq!(string(&meta, "pod"), Some(pod.to_string()));
    assert!(
        pod.to_string()
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"/-.".contains(&byte))
    );
    assert!(!pod.name().contains('/') && !pod.name().starts_with('.'));
    assert!(
        pod.uid().is_none_or(
            |uid| string(&meta, "pod-uid").is_some_and(|it| it.eq_ignore_ascii_case(uid))
        )
    );
}

/// An object counts as absent only if a `Status` names it. An RBAC manifest is offered only for the authorizer's
/// own message.
pub fn check_error_response(code: u16, body: &[u8]) {
    let call = Call {
        verb: "get",
        group: "",
        resource: "pods",
        namespace: Some("a"),
        name: Some("b"),
    };
    let error = classify(&call, code, None, body);
    let status: Value = serde_json::from_slice(body).unwrap_or_default();
    if error.kind() == crate::ErrorKind::NotFound {
        assert!(code == 404 && status["kind"] == "Status" && status["reason"] == "NotFound");
        assert!(status["details"]["kind"] == "pods" && status["details"]["name"] == "b");
    }
    if error.fix().is_some() {
        assert!(code == 403 && error.kind() == ErrorKind::Forbidden);
        let message = status["message"].as_str().expect("a message");
        assert!(
            message.contains(" is forbidden: User ") && message.contains("\" cannot get resource ")
        );
    }
}

pub(crate) fn read_page(
    bytes: &[u8],
    chunk: usize,
    limits: PageLimits,
) -> Result<(ListMeta, Vec<Vec<u8>>), String> {
    let (mut page, mut items) = (Page::new(limits), Vec::new());
    let mut on_item =
        |cursor: &mut Cursor<'_>| cursor.object().map(|(_, json)| items.push(json.to_vec()));
    for chunk in bytes.chunks(chunk.max(1)) {
        page.push(chunk, &mut on_item)?;
    }
    let meta = page.finish(&mut on_item)?;
    Ok((meta, items))
}

/// A page gives the same result however it is split into chunks, and is accepted only if it is JSON with those
/// items.
pub fn check_page(bytes: &[u8], chunk: usize) {
    let whole = read_page(bytes, bytes.len(), PageLimits::DEFAULT).ok();
    assert_eq!(
        read_page(
            bytes,
            chunk,
            PageLimits {
                batch: 1,
                ..PageLimits::DEFAULT
            }
        )
        .ok(),
        whole
    );
    let Some((_, items)) = whole else { return };
    let mut heads = Vec::new();
    let mut page = Page::new(PageLimits {
        batch: usize::MAX,
        ..PageLimits::DEFAULT
    });
    // Each item's place in the page follows from how much is left after it.
    let mut on_item = |cursor: &mut Cursor<'_>| {
        cursor
            .object()
            .map(|(_, json)| heads.push(cursor.left() + json.len()))
    };
    let end = Cursor::partial(bytes).left();
    page.push(bytes, &mut on_item)
        .and_then(|_| page.finish(&mut on_item))
        .expect("as before");
    let mut checked = bytes.to_vec();
    for (item, left) in items.iter().zip(heads).rev() {
        checked.splice(end - left..end - left + item.len(), checked_part(item));
    }
    let listed: Option<Vec<Box<RawValue>>> =
        serde_json::from_str(members(&checked)["items"].get()).expect("a list");
    let items: Vec<_> = items
        .iter()
        .map(|item| String::from_utf8_lossy(&checked_part(item)).into_owned())
        .collect();
    assert_eq!(
        listed
            .iter()
            .flatten()
            .map(|item| item.get())
            .collect::<Vec<_>>(),
        items
    );
}

/// An object without its `managedFields`, which is skipped unchecked. Where that is JSON, it must
/// have been skipped exactly.
fn checked_part(object: &[u8]) -> Vec<u8> {
    let meta = Meta::parse(object).expect("an object");
    if let Some(start) = meta
        .managed_fields
        .first()
        .and_then(|first| object.element_offset(first))
    {
        let mut values =
            serde_json::Deserializer::from_slice(&object[start..]).into_iter::<IgnoredAny>();
        assert!(
            values.next().is_some_and(|it| it.is_err())
                || values.byte_offset() == meta.managed_fields.len()
        );
    }
    meta.without_managed_fields(object).into_owned()
}

/// A watch gives the same lines however it is cut, and an event only for a line that is that event.
pub fn check_watch(bytes: &[u8], chunk: usize) {
    let (mut lines, mut got) = (Lines::default(), Vec::new());
    for chunk in bytes.chunks(chunk.max(1)) {
        lines.push(chunk, usize::MAX).expect("no limit");
        got.extend(std::iter::from_fn(|| lines.take().map(<[u8]>::to_vec)));
    }
    let mut expected: Vec<&[u8]> = bytes.split(|byte| *byte == b'\n').collect();
    assert_eq!(
        lines.is_mid_line(),
        expected.pop().is_some_and(|rest| !rest.is_empty())
    );
    assert_eq!(got, expected);
    for line in expected {
        let (kinds, meta): (&[&str], _) = match WatchEvent::parse(line) {
            Ok(WatchEvent::Applied(meta, _)) => (&["ADDED", "MODIFIED"], meta),
            Ok(WatchEvent::Deleted(meta)) => (&["DELETED"], meta),
            _ => continue,
        };
        let event = members(&meta.without_managed_fields(line));
        assert!(kinds.contains(&&*string(&event, "type").expect("a type")));
        let metadata = members(
            members(event["object"].get().as_bytes())["metadata"]
                .get()
                .as_bytes(),
        );
        assert_eq!(string(&metadata, "name").as_deref(), Some(&*meta.name));
    }
}

/// Our annotations are accepted only in format 1 and exactly as written, and they survive being stored again.
pub fn check_annotations(bytes: &[u8]) {
    use crate::{internal::annotations::print, projection, propagation};
    let Ok(text) = str::from_utf8(bytes) else {
        return;
    };
    let format = || assert_eq!(members(bytes)["format"].get(), "1");
    if let Ok(annotation) = projection::annotation::ProjectionAnnotation::parse(text) {
        format();
        assert_eq!(
            serde_json::from_str(members(bytes)["keys"].get())
                .ok()
                .as_ref(),
            Some(&annotation.keys)
        );
        assert_eq!(
            projection::annotation::ProjectionAnnotation::parse(&print(&annotation)),
            Ok(annotation)
        );
    }
    if let Ok(annotation) = propagation::annotation::PropagationAnnotation::parse(text) {
        format();
        assert_eq!(
            string(&members(bytes), "origin").as_ref(),
            Some(&annotation.origin)
        );
        assert!(
            !annotation.origin.is_empty()
                && annotation
                    .origin
                    .bytes()
                    .all(|it| it.is_ascii_alphanumeric() || it == b'-')
        );
        assert_eq!(
            propagation::annotation::PropagationAnnotation::parse(&print(&annotation)),
            Ok(annotation)
        );
    }
}

type JsonMembers = std::collections::HashMap<String, Box<RawValue>>;

/// Parses an object with serde, as the reference to compare with. Like our parser, it does not decode the values.
fn members(json: &[u8]) -> JsonMembers {
    serde_json::from_str(&String::from_utf8_lossy(json)).expect("a JSON object")
}

fn string(members: &JsonMembers, name: &str) -> Option<String> {
    serde_json::from_str(members.get(name)?.get()).ok()
}
