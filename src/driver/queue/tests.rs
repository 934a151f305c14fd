use std::{collections::HashSet, iter, time::Duration};

use super::*;

fn queue_of(keys: impl IntoIterator<Item = (u32, RunCause)>) -> Queue<u32> {
    let mut queue = Queue::new();
    for (key, cause) in keys {
        assert!(queue.add(key.into(), cause, Instant::now()));
    }
    queue
}

/// Runs the next key.
fn run(queue: &mut Queue<u32>) -> Option<(u32, RunCause)> {
    let key = queue.pop()?;
    let request = queue.start(&key).unwrap();
    queue.put_back(key.clone());
    Some((*key, request.cause))
}

fn run_all(queue: &mut Queue<u32>) -> Vec<(u32, RunCause)> {
    iter::from_fn(|| run(queue)).take(1000).collect()
}

#[test]
fn each_cause_has_a_name_of_its_own() {
    use RunCause::*;
    let causes = [
        Edit, Change, Related, Trigger, Requeue, Retry, Recovery, Start,
    ];
    let names: HashSet<_> = causes.map(RunCause::as_str).into();
    assert_eq!(names.len(), causes.len());
}

#[test]
fn a_key_is_owed_one_run_for_its_most_urgent_cause() {
    let mut queue = queue_of([
        (1, RunCause::Start),
        (2, RunCause::Change),
        (3, RunCause::Change),
    ]);
    for (key, cause) in [
        (1, RunCause::Edit),
        (2, RunCause::Related),
        (3, RunCause::Retry),
    ] {
        assert!(!queue.add(key.into(), cause, Instant::now()));
    }
    assert!(queue.has_queued());
    let expected = [
        (1, RunCause::Edit),
        (2, RunCause::Change),
        (3, RunCause::Change),
    ];
    assert_eq!(run_all(&mut queue), expected);
    assert!(!queue.has_queued() && queue.entries.is_empty());
}

#[test]
fn a_key_that_is_triggered_again_keeps_its_place() {
    let mut queue = queue_of([(1, RunCause::Change), (2, RunCause::Change)]);
    queue.add(1.into(), RunCause::Change, Instant::now());
    assert_eq!(run(&mut queue), Some((1, RunCause::Change)));
}

#[test]
fn the_backlog_gets_each_fourth_turn_beside_edits() {
    let edits = (1..=7).map(|key| (key, RunCause::Edit));
    let mut queue = queue_of(edits.chain([10, 11, 12].map(|key| (key, RunCause::Start))));
    let keys: Vec<u32> = run_all(&mut queue).iter().map(|(key, _)| *key).collect();
    assert_eq!(keys, [1, 2, 3, 10, 4, 5, 6, 11, 7, 12]);
}

#[test]
fn turns_that_nobody_else_wanted_use_up_no_share() {
    let mut queue = queue_of((1..=4).map(|key| (key, RunCause::Edit)));
    for _ in 0..3 {
        run(&mut queue);
    }
    queue.add(10.into(), RunCause::Start, Instant::now());
    assert_eq!(run(&mut queue), Some((4, RunCause::Edit)));
}

#[test]
fn a_key_that_a_gate_held_waits_behind_edits_and_gets_a_new_turn() {
    let mut queue = queue_of([(1, RunCause::Edit)]);
    let key = queue.pop().unwrap();
    let first_taken = queue.first_taken(&key).unwrap();
    assert_eq!(queue.first_taken(&key), Some(first_taken));
    queue.put_back_last(key);
    queue.add(2.into(), RunCause::Edit, Instant::now());
    assert_eq!(run(&mut queue), Some((2, RunCause::Edit)));
    let key = queue.pop().unwrap();
    assert!(queue.first_taken(&key).unwrap() > first_taken);
}

#[test]
fn only_an_edit_outlasts_keep_only_edit() {
    let mut queue = queue_of([(1, RunCause::Edit), (2, RunCause::Change)]);
    queue.keep_only_edit(1.into());
    queue.keep_only_edit(2.into());
    assert_eq!(run_all(&mut queue), [(1, RunCause::Edit)]);
}

#[test]
fn nothing_is_kept_for_a_key_that_is_forgotten() {
    let mut queue = queue_of((0..1000).map(|key| (key, RunCause::Start)));
    queue.set_timer(0.into(), Instant::now(), RunCause::Requeue);
    for key in 0..990 {
        queue.forget(key.into());
    }
    queue.shrink();
    assert_eq!((queue.entries.len(), queue.next_timer()), (10, None));
    assert!((20..100).contains(&queue.entries.capacity()));
}

#[test]
fn timers_of_one_instant_all_run_out_in_order_and_none_early() {
    let mut queue = queue_of([]);
    let now = Instant::now();
    let later = now + Duration::from_secs(1);
    queue.set_timer(3.into(), now, RunCause::Retry);
    for key in [2, 1, 3] {
        queue.set_timer(key.into(), later, RunCause::Requeue);
    }
    assert!(queue.pop_timer(now).is_none());
    let due = iter::from_fn(|| queue.pop_timer(later)).take(10);
    assert_eq!(due.map(|(key, ..)| *key).collect::<Vec<_>>(), [2, 1, 3]);
    assert!(queue.entries.is_empty());
}

#[test]
fn a_timer_that_waits_for_room_in_its_lane_counts_as_queued() {
    let waiting = (1..=TIMERS_AHEAD as u32).map(|key| (key, RunCause::Requeue));
    let mut queue = queue_of(waiting);
    let now = Instant::now();
    queue.set_timer(0.into(), now, RunCause::Requeue);
    assert_eq!(queue.next_timer(), None);
    let timers = ("timer", TIMERS_AHEAD + 1);
    let depths = [("edit", 0), ("event", 0), timers, ("backlog", 0)];
    assert_eq!(queue.depths(now), depths);
    run(&mut queue);
    assert_eq!(queue.next_timer(), Some(now));
}
