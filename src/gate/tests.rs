use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::SystemTime,
};

use tokio::time::Instant;

use super::*;
use crate::{Error, ErrorKind, testing::MemoryGate};

const LONG: Duration = Duration::from_secs(3600);

fn error(kind: ErrorKind) -> Error {
    Error::new(kind, "the cause")
}

fn in_state(state: State) -> Readiness {
    Readiness::new(
        state,
        matches!(state, State::Failed | State::Degraded).then(|| error(ErrorKind::Unavailable)),
    )
}

#[tokio::test(start_paused = true)]
async fn a_composite_fails_at_once_whatever_the_others_wait_for() {
    let (slow, failing) = (
        MemoryGate::new(Readiness::syncing()),
        MemoryGate::new(Readiness::syncing()),
    );
    let both = Gates::new().with(slow).with(failing.clone());
    let started = Instant::now();
    let fail = async { failing.set_readiness(Readiness::failed(error(ErrorKind::Forbidden))) };
    let (result, ()) = tokio::join!(both.ready(LONG), fail);
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Forbidden);
    assert_eq!(started.elapsed(), Duration::ZERO);
}

#[test]
fn a_composite_is_in_the_worst_state_of_its_members() {
    use State::*;
    let order = [Ready, Degraded, Standby, Syncing, Failed];
    for (at, better) in order.iter().enumerate() {
        for worse in &order[at..] {
            assert_eq!(
                Readiness::all([in_state(*better), in_state(*worse)]).state(),
                *worse
            );
            assert_eq!(
                Readiness::all([in_state(*worse), in_state(*better)]).state(),
                *worse
            );
        }
    }
    assert_eq!(order.map(State::is_open), [true, true, false, false, false]);
    assert_eq!(
        order.map(State::as_str),
        ["ready", "degraded", "standby", "syncing", "failed"]
    );
    assert_eq!(Gates::new().readiness().state(), Ready);
}

#[test]
fn a_composite_has_the_earliest_deadline_and_the_oldest_contact() {
    let (soon, long_ago) = (std::time::Instant::now() + LONG, SystemTime::now() - LONG);
    let first = Readiness::ready()
        .until(soon)
        .with_last_contact(Some(SystemTime::now()));
    let both = Readiness::all([
        first,
        Readiness::ready()
            .until(soon + LONG)
            .with_last_contact(Some(long_ago)),
    ]);
    assert_eq!(
        (both.valid_until(), both.last_contact()),
        (Some(soon), Some(long_ago))
    );
}

#[test]
fn a_composite_is_ready_since_its_last_member_and_in_trouble_since_its_first() {
    let pair = |state| {
        let early = in_state(state).after(None);
        let later = std::iter::repeat_with(|| in_state(state).after(None))
            .find(|it| it.since() > early.since())
            .unwrap();
        (
            early.since(),
            later.since(),
            Readiness::all([early, later]).since(),
        )
    };
    let (_, later, both) = pair(State::Ready);
    assert_eq!(both, later);
    let (early, _, both) = pair(State::Failed);
    assert_eq!(both, early);
}

#[test]
fn since_holds_while_the_state_does() {
    let failed = in_state(State::Failed).after(None);
    assert!(std::iter::repeat_with(SystemTime::now).any(|now| Some(now) > failed.since()));
    assert_eq!(
        in_state(State::Failed).after(Some(&failed)).since(),
        failed.since()
    );
    assert!(Readiness::ready().after(Some(&failed)).since() > failed.since());
}

#[test]
fn only_a_new_state_or_a_new_fatal_cause_is_news() {
    let failed = |kind, text| Readiness::failed(Error::new(kind, text));
    assert!(failed(ErrorKind::Timeout, "a").same_as(&failed(ErrorKind::Unavailable, "b")));
    assert!(!failed(ErrorKind::Forbidden, "a").same_as(&failed(ErrorKind::Forbidden, "b")));
    assert!(!Readiness::ready().same_as(&Readiness::syncing()));
    assert!(!Readiness::syncing().same_as(&Readiness::new(
        State::Syncing,
        Some(error(ErrorKind::Timeout))
    )));
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_with_the_reason_for_it() {
    let syncing = MemoryGate::new(Readiness::new(
        State::Syncing,
        Some(error(ErrorKind::Unavailable)),
    ));
    let late = syncing.ready(LONG).await.unwrap_err();
    assert_eq!(
        (late.kind(), late.message()),
        (ErrorKind::NotReady, "not synced yet: the cause")
    );
    let started = Instant::now();
    assert_eq!(
        MemoryGate::new(Readiness::standby())
            .ready(LONG)
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::NotLeader
    );
    assert_eq!(started.elapsed(), LONG);
    MemoryGate::new(in_state(State::Degraded))
        .ready(Duration::ZERO)
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_pass_waits_for_a_sync_but_not_for_leadership() {
    let started = Instant::now();
    assert_eq!(
        settle(&MemoryGate::new(Readiness::standby()), None, LONG)
            .await
            .state(),
        State::Standby
    );
    assert_eq!(started.elapsed(), Duration::ZERO);
    assert_eq!(
        settle(&MemoryGate::new(Readiness::syncing()), None, LONG)
            .await
            .state(),
        State::Syncing
    );
    assert_eq!(started.elapsed(), LONG);
}

#[tokio::test(start_paused = true)]
async fn an_open_state_closes_at_its_deadline() {
    let leading = Readiness::ready().until((Instant::now() + LONG).into_std());
    leading.check().unwrap();
    tokio::time::advance(LONG).await;
    assert_eq!(leading.check().unwrap_err().kind(), ErrorKind::NotLeader);
}

#[tokio::test(start_paused = true)]
async fn a_gate_with_only_the_required_method_is_polled() {
    struct Flag(AtomicBool);
    impl ReadinessGate for Flag {
        fn readiness(&self) -> Readiness {
            if self.0.load(SeqCst) {
                Readiness::ready()
            } else {
                Readiness::syncing()
            }
        }
    }
    let (flag, started) = (Arc::new(Flag(AtomicBool::new(false))), Instant::now());
    let boxed: Box<dyn ReadinessGate> = Box::new(flag.clone());
    let (result, ()) = tokio::join!(boxed.ready(LONG), async { flag.0.store(true, SeqCst) });
    result.unwrap();
    assert!(started.elapsed() < Duration::from_secs(1));
}

#[test]
fn a_composite_asks_its_members_about_the_namespace() {
    struct OnlyA;
    impl ReadinessGate for OnlyA {
        fn readiness(&self) -> Readiness {
            Readiness::syncing()
        }
        fn readiness_in(&self, namespace: &str) -> Readiness {
            if namespace == "a" {
                Readiness::ready()
            } else {
                Readiness::syncing()
            }
        }
    }
    let gates = Gates::new().with(OnlyA);
    assert_eq!(
        (
            gates.readiness_in("a").state(),
            gates.readiness_in("b").state()
        ),
        (State::Ready, State::Syncing)
    );
    let gates = gates.with(MemoryGate::new(in_state(State::Failed)));
    assert_eq!(format!("{gates:?}"), "[Syncing, Failed]");
}

#[test]
fn prints_one_line_for_a_person() {
    let readiness = in_state(State::Degraded)
        .after(None)
        .with_last_contact(Some(SystemTime::now() - LONG));
    let line = readiness.to_string();
    assert!(
        line.starts_with("degraded for ")
            && line.contains("last contact 36")
            && line.ends_with("s ago: the cause"),
        "{line}"
    );
}
