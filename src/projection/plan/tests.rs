use super::*;

const GRACE: Duration = Duration::from_secs(30);

fn at(seconds: i64) -> Timestamp {
    Timestamp::from_second(1_000_000 + seconds).unwrap()
}

/// `k=v` is in `data`, and `k:v` in `binaryData`.
fn content(items: &[&str]) -> Content {
    let item = |text: &&str| {
        let (key, value) = text.split_once(['=', ':']).unwrap();
        (
            key.to_owned(),
            Item {
                bytes: value.into(),
                binary: text.contains(':'),
            },
        )
    };
    items.iter().map(item).collect()
}

fn managed(items: &[&str]) -> Keys {
    let mut keys = Keys {
        content: content(items),
        marks: Marks::default(),
    };
    keys.marks.keys.extend(keys.content.keys().cloned());
    keys
}

fn marked(items: &[&str], key: &str, since: i64) -> Keys {
    let mut keys = managed(items);
    keys.marks.unused.insert(key.into(), at(since));
    keys
}

fn plan(now: &Keys, desired: &[&str], uses: Option<&[KeyUse]>) -> Plan {
    converge(
        now,
        &Facts {
            desired: &content(desired),
            fallbacks: &content(&["f=fallback"]),
            uses,
            writable: true,
            now: at(0),
            grace: GRACE,
        },
    )
}

fn reasons(plan: &Plan) -> Vec<(Reason, &str)> {
    plan.notes
        .iter()
        .map(|(reason, key, _)| (*reason, &**key))
        .collect()
}

fn uses(key: &str, need: Need) -> [KeyUse; 1] {
    [KeyUse::new("Pod/p", key, need)]
}

#[test]
fn a_mark_waits_out_its_grace_and_the_earliest_is_due() {
    let mut now = marked(&["a=1", "b=1", "c=1"], "a", -20);
    now.marks.unused.insert("b".into(), at(-30));
    let plan = plan(&now, &[], Some(&[]));
    assert_eq!(
        reasons(&plan),
        [(Reason::Grace, "a"), (Reason::Marked, "c")]
    );
    assert_eq!(
        (plan.due, &*plan.candidates),
        (Some(Duration::from_secs(10)), &["b".to_owned()][..])
    );
    assert!(
        plan.next.content == now.content
            && plan.next.marks.unused["a"] == at(-20)
            && plan.next.marks.unused["c"] == at(0)
    );
}

#[test]
fn a_mark_from_the_future_cannot_hold_a_key_for_ever() {
    let skewed = plan(&marked(&["a=1"], "a", 30), &[], Some(&[]));
    assert_eq!(
        (reasons(&skewed), skewed.due),
        (vec![(Reason::Grace, "a")], Some(GRACE))
    );
    assert_eq!(
        plan(&marked(&["a=1"], "a", 31), &[], Some(&[]))
            .next
            .marks
            .unused["a"],
        at(0)
    );
    assert_eq!(
        plan(&marked(&["a=1"], "a", -1000), &[], Some(&[])).candidates,
        ["a"]
    );
}

#[test]
fn a_use_or_a_wish_clears_the_mark_and_no_usage_leaves_it() {
    let now = marked(&["a=1"], "a", -100);
    for cleared in [
        plan(&now, &[], Some(&uses("*", Need::SubPath))),
        plan(&now, &["a=1"], None),
    ] {
        assert!(cleared.next == managed(&["a=1"]) && cleared.candidates.is_empty());
    }
    let blind = plan(&now, &[], None);
    assert!(blind.next == now && blind.candidates.is_empty());
}

#[test]
fn a_key_that_someone_else_removed_is_forgotten() {
    let mut now = marked(&["a=1"], "a", -1);
    now.content.clear();
    assert!(plan(&now, &[], Some(&[])).next == Keys::default());
}

#[test]
fn only_a_required_key_is_missing_and_a_fallback_overwrites_nothing() {
    assert_eq!(
        reasons(&plan(&Keys::default(), &[], Some(&uses("a", Need::Volume)))),
        [(Reason::Missing, "a")]
    );
    let two = [
        KeyUse::new("Pod/p", "a", Need::Env),
        KeyUse::new("Pod/q", "b", Need::Env),
    ];
    assert_eq!(
        plan(&Keys::default(), &[], Some(&two)).notes[0].2,
        "required by Pod/p"
    );
    assert_eq!(
        reasons(&plan(
            &Keys::default(),
            &[],
            Some(&uses("f", Need::SubPath))
        )),
        []
    );
    assert!(
        plan(&Keys::default(), &[], Some(&uses("f", Need::Env))).next == managed(&["f=fallback"])
    );
    let binary = plan(&managed(&["f:1"]), &["f:1"], Some(&uses("f", Need::Env)));
    assert!(reasons(&binary) == [(Reason::Missing, "f")] && binary.next == managed(&["f:1"]));
}

#[test]
fn an_object_that_cannot_be_written_keeps_its_values() {
    let (now, desired, fallbacks) = (
        managed(&["a=1"]),
        content(&["a=2", "b=1"]),
        content(&["f=1"]),
    );
    let uses = uses("f", Need::Volume);
    let plan = converge(
        &now,
        &Facts {
            desired: &desired,
            fallbacks: &fallbacks,
            uses: Some(&uses),
            writable: false,
            now: at(0),
            grace: GRACE,
        },
    );
    assert!(plan.next == now && reasons(&plan) == [(Reason::Missing, "f")]);
}

#[test]
fn a_move_to_binary_data_waits_only_for_environment_variables() {
    let (now, desired) = (managed(&["a=1"]), content(&["a:2"]));
    let first = plan(&now, &["a:2"], Some(&[]));
    assert!(first.next == now && first.candidates == ["a"]);
    let held = plan(&now, &["a:2"], Some(&uses("a", Need::Env)));
    assert!(held.candidates.is_empty() && reasons(&held) == [(Reason::InUse, "a")]);
    assert!(remove(&now, &first.candidates, &desired, &uses("a", Need::Env)).next == now);
    assert!(
        remove(&now, &first.candidates, &desired, &uses("a", Need::Volume)).next
            == managed(&["a:2"])
    );
    assert!(
        plan(&managed(&["a:1", "b:1"]), &["a=2", "b:2"], None).next == managed(&["a=2", "b:2"])
    );
}

#[test]
fn the_last_look_puts_back_only_what_is_needed_and_still_missing() {
    let (taken, empty) = (content(&["a=1", "b=1"]), Keys::default());
    assert!(put_back(&empty, &taken, Some(&uses("a", Need::SubPath))).next == managed(&["a=1"]));
    assert!(put_back(&empty, &taken, None).next == managed(&["a=1", "b=1"]));
    assert!(
        put_back(&managed(&["a=newer", "b:moved"]), &taken, None).next
            == managed(&["a=newer", "b=1"])
    );
    assert!(
        put_back(
            &managed(&["b:moved"]),
            &taken,
            Some(&uses("b", Need::Volume))
        )
        .notes
        .is_empty()
    );
}

#[test]
fn names_ten_holders_and_counts_the_rest() {
    let many = |count| {
        (0..count)
            .map(|n| KeyUse::new(format!("{n:x}"), "a", Need::Env))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        holders(many(10).iter()).unwrap(),
        "0, 1, 2, 3, 4, 5, 6, 7, 8, 9"
    );
    assert_eq!(
        holders(many(13).iter()).unwrap(),
        "0, 1, 2, 3, 4, 5, 6, 7, 8, 9 and 3 more"
    );
}
