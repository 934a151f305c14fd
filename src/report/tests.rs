use serde_json::json;

use super::*;
use crate::ErrorKind;

fn sample() -> Report {
    let mut report = Report::new(true);
    report.push(Reason::Removed, "t1", "pod a/b is gone");
    report.tally(Reason::Current, 2);
    let mut other = Report::default();
    other.fail("t2", Error::new(ErrorKind::Timeout, "slow"));
    other.due_in(Duration::from_secs(9));
    other.due_in(Duration::from_secs(12));
    report.merge(other);
    report
}

#[test]
fn prints_a_summary_and_a_line_an_entry() {
    let expected = "dry run: 1 changed, 2 kept, 1 failed (1 removed, 2 current, 1 failed); come \
                    back in 9.0s\n  removed t1: pod a/b is gone\n  failed t2: slow";
    assert_eq!(sample().to_string(), expected);
}

#[test]
fn several_passes_combine_into_the_worst_error_with_all_that_was_done() {
    assert_eq!(
        Report::combine([Ok(sample()), Ok(sample())])
            .unwrap()
            .changed(),
        2
    );
    let failed = |kind| Err(Error::new(kind, "").with_report(sample()));
    let error = Report::combine([
        failed(ErrorKind::Timeout),
        Ok(sample()),
        failed(ErrorKind::Halted),
    ])
    .unwrap_err();
    assert_eq!(
        (error.kind(), error.report().unwrap().changed()),
        (ErrorKind::Halted, 3)
    );
}

#[test]
fn serializes_as_plain_data() {
    let expected = json!({
        "dryRun": true,
        "counts": {"removed": 1, "current": 2, "failed": 1},
        "entries": [
            {"reason": "removed", "subject": "t1", "detail": "pod a/b is gone"},
            {"reason": "failed", "subject": "t2", "detail": "slow", "error": "timeout"},
        ],
        "requeueAfterSeconds": 9.0,
    });
    assert_eq!(serde_json::to_value(sample()).unwrap(), expected);
}

#[test]
fn the_action_is_the_sooner_of_due_work_and_a_resync() {
    let mut report = Report::default();
    assert_eq!(report.action(), Action::await_change());
    report.resync();
    assert_eq!(
        (report.action(), report.requeue_after()),
        (Action::requeue(Duration::from_secs(60)), None)
    );
    report.merge(sample());
    assert_eq!(report.action(), Action::requeue(Duration::from_secs(9)));
}

#[test]
fn the_condition_is_false_only_when_a_person_is_needed() {
    let mut report = Report::default();
    report.push(Reason::NamespaceClosed, "a/x", "terminating");
    assert_eq!(report.condition("Synced", None, &[]).status, "True");
    report.push(Reason::NameTaken, "b/x", "taken");
    let condition = report.condition("Synced", None, &[]);
    assert_eq!(
        (&*condition.status, &*condition.reason),
        ("False", "NameTaken")
    );
    assert_eq!(condition.message, "name_taken b/x: taken");
}
