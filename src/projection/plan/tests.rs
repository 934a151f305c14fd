//! States are compared with `assert!`, because values have no `Debug`.

use super::*;

const GRACE: Duration = Duration::from_secs(30);

fn at(seconds: i64) -> Timestamp {
    Timestamp::from_second(1_000_000 + seconds).unwrap()
}

/// `k=v` is in `data`, and `k:v` in `binaryData`.
fn content(entries: &[&str]) -> KeyMap {
    let mut content = KeyMap::new();
    for entry in entries {
        let (key, text) = entry.split_once(['=', ':']).unwrap();
        let value = if entry.contains(':') {
            KeyValue::Binary(text.into())
        } else {
            KeyValue::Text(text.into())
        };
        content.insert(key.into(), value);
    }
    content
}

fn managed(entries: &[&str]) -> ProjectedState {
    let mut state = ProjectedState {
        content: content(entries),
        annotation: ProjectionAnnotation::default(),
    };
    state.annotation.keys.extend(state.content.keys().cloned());
    state
}

fn unused_since(entries: &[&str], key: &str, since: i64) -> ProjectedState {
    let mut state = managed(entries);
    state.annotation.unused.insert(key.into(), at(since));
    state
}

fn plan(current: &ProjectedState, desired: &[&str], uses: Option<&[KeyUse]>) -> KeyPlan {
    let facts = Facts {
        desired: &content(desired),
        fallbacks: &content(&["f=fallback"]),
        uses,
        writable: true,
        now: at(0),
        grace: GRACE,
    };
    converge(current, &facts)
}

fn reasons(plan: &KeyPlan) -> Vec<(Reason, &str)> {
    let notes = plan.notes.iter();
    notes.map(|note| (note.reason, &*note.key)).collect()
}

fn uses(key: &str, need: Need) -> [KeyUse; 1] {
    [KeyUse::new("Pod/p", key, need)]
}

#[test]
fn a_mark_waits_out_its_grace_and_the_earliest_is_due() {
    let mut current = unused_since(&["a=1", "b=1", "c=1"], "a", -20);
    current.annotation.unused.insert("b".into(), at(-30));
    let plan = plan(&current, &[], Some(&[]));
    assert_eq!(
        reasons(&plan),
        [(Reason::Grace, "a"), (Reason::Marked, "c")]
    );
    assert_eq!(plan.due, Some(Duration::from_secs(10)));
    assert_eq!(plan.candidates, ["b"]);
    assert!(plan.next.content == current.content);
    assert_eq!(plan.next.annotation.unused["a"], at(-20));
    assert_eq!(plan.next.annotation.unused["c"], at(0));
}

#[test]
fn a_mark_from_the_future_cannot_hold_a_key_for_ever() {
    let started_at = |since| plan(&unused_since(&["a=1"], "a", since), &[], Some(&[]));
    assert_eq!(reasons(&started_at(30)), [(Reason::Grace, "a")]);
    assert_eq!(started_at(30).due, Some(GRACE));
    assert_eq!(started_at(31).next.annotation.unused["a"], at(0));
    assert_eq!(started_at(-1000).candidates, ["a"]);
}

#[test]
fn where_marks_do_not_all_fit_a_running_period_comes_first_even_from_a_clock_that_is_ahead() {
    let current = unused_since(&["a=1", "b=1", "c=1"], "c", 5);
    let mut plan = plan(&current, &[], Some(&[]));
    plan.limit_grace_starts(&current, GRACE_STARTS_OVERHEAD + 2 * grace_start_size("a"));
    assert!(plan.next.annotation.unused.keys().eq(["a", "c"]));
    assert_eq!(
        reasons(&plan),
        [
            (Reason::Marked, "a"),
            (Reason::Deferred, "b"),
            (Reason::Grace, "c")
        ]
    );
}

#[test]
fn a_key_that_is_used_or_desired_again_loses_its_mark_and_no_usage_leaves_it() {
    let current = unused_since(&["a=1"], "a", -100);
    let used = plan(&current, &[], Some(&uses("*", Need::SubPath)));
    let desired = plan(&current, &["a=1"], None);
    for cleared in [used, desired] {
        assert!(cleared.next == managed(&["a=1"]));
        assert!(cleared.candidates.is_empty());
    }
    let blind = plan(&current, &[], None);
    assert!(blind.next == current);
    assert!(blind.candidates.is_empty());
}

#[test]
fn a_key_that_someone_else_removed_is_forgotten() {
    let mut current = unused_since(&["a=1"], "a", -1);
    current.content.clear();
    assert!(plan(&current, &[], Some(&[])).next == ProjectedState::default());
}

#[test]
fn only_a_required_key_is_missing() {
    let lacking = |uses: &[KeyUse]| plan(&ProjectedState::default(), &[], Some(uses));
    assert_eq!(
        reasons(&lacking(&uses("a", Need::Volume))),
        [(Reason::Missing, "a")]
    );
    assert_eq!(reasons(&lacking(&uses("f", Need::SubPath))), []);
    assert_eq!(reasons(&lacking(&uses("*", Need::Volume))), []);
    let two = [
        KeyUse::new("Pod/p", "a", Need::Env),
        KeyUse::new("Pod/q", "b", Need::Env),
    ];
    assert_eq!(lacking(&two).notes[0].detail, "required by Pod/p");
}

#[test]
fn a_fallback_supplies_a_missing_key_and_overwrites_nothing() {
    let uses = uses("f", Need::Env);
    assert!(plan(&ProjectedState::default(), &[], Some(&uses)).next == managed(&["f=fallback"]));
    let binary = plan(&managed(&["f:1"]), &["f:1"], Some(&uses));
    assert_eq!(reasons(&binary), [(Reason::Missing, "f")]);
    assert!(binary.next == managed(&["f:1"]));
}

#[test]
fn an_object_that_cannot_be_written_keeps_its_values() {
    let current = managed(&["a=1"]);
    let facts = Facts {
        desired: &content(&["a=2", "b=1"]),
        fallbacks: &content(&["f=1"]),
        uses: Some(&uses("f", Need::Volume)),
        writable: false,
        now: at(0),
        grace: GRACE,
    };
    let plan = converge(&current, &facts);
    assert!(plan.next == current);
    assert_eq!(reasons(&plan), [(Reason::Missing, "f")]);
}

#[test]
fn a_move_to_binary_data_waits_only_for_environment_variables() {
    let current = managed(&["a=1"]);
    let free = plan(&current, &["a:2"], Some(&[]));
    assert!(free.next == current);
    assert_eq!(free.candidates, ["a"]);
    let held = plan(&current, &["a:2"], Some(&uses("a", Need::Env)));
    assert!(held.candidates.is_empty());
    assert_eq!(reasons(&held), [(Reason::InUse, "a")]);

    let desired = content(&["a:2"]);
    let used_by = |need| remove(&current, &free.candidates, &desired, &uses("a", need)).next;
    assert!(used_by(Need::Env) == current);
    assert!(used_by(Need::Volume) == managed(&["a:2"]));

    let from_binary = plan(&managed(&["a:1", "b:1"]), &["a=2", "b:2"], None);
    assert!(from_binary.next == managed(&["a=2", "b:2"]));
}

#[test]
fn the_last_look_puts_back_only_what_is_needed_and_still_missing() {
    let removed = content(&["a=1", "b=1"]);
    let after = |current: &[&str], live| put_back(&managed(current), &removed, live).next;
    let sub_path = uses("a", Need::SubPath);
    let volume = uses("b", Need::Volume);
    assert!(after(&[], Some(&sub_path)) == managed(&["a=1"]));
    assert!(after(&[], None) == managed(&["a=1", "b=1"]));
    assert!(after(&["a=newer", "b:moved"], None) == managed(&["a=newer", "b=1"]));
    assert!(after(&["b:moved"], Some(&volume)) == managed(&["b:moved"]));
}

#[test]
fn names_ten_holders_and_counts_the_rest() {
    let named = |count| {
        let names: Vec<String> = (0..count).map(|n| format!("{n:x}")).collect();
        name_a_few(names.iter().map(String::as_str)).unwrap()
    };
    assert_eq!(named(10), "0, 1, 2, 3, 4, 5, 6, 7, 8, 9");
    assert_eq!(named(13), "0, 1, 2, 3, 4, 5, 6, 7, 8, 9 and 3 more");
}
