//! One reflector's pending writes, in virtual time.

use std::collections::HashMap;

use futures::FutureExt;
use http::Method;
use tokio::time::advance;

use super::*;
use crate::internal::barrier::WriteLog;

const PATIENCE: Duration = Duration::from_secs(10);

/// A reflector of pods. Its cache holds the pod "p" of the namespace "a", at version 5.
struct Reflector {
    pending: PendingWrites,
    table: Arc<Mutex<HashMap<String, Stamp>>>,
}

/// A write that has been sent.
struct Sent {
    log: Arc<WriteLog>,
    entry: Arc<LoggedWrite>,
    target: WriteTarget,
}

impl Reflector {
    fn new(namespace: &str, selector: Selector) -> Self {
        let table = HashMap::from([("p".to_owned(), Stamp::of("5"))]);
        let table = Arc::new(Mutex::new(table));
        let reader = table.clone();
        let held = move |_: &str, name: &str| reader.lock().get(name).copied();
        let pending = PendingWrites::new(pods(namespace), selector, held);
        pending.relisted(pending.begin_list(), "5");
        Self { pending, table }
    }

    fn plain() -> Self {
        Self::new("a", Selector::default())
    }

    fn with_selector(namespace: &str) -> Self {
        Self::new(
            namespace,
            Selector {
                is_set: true,
                labels: "app=web".into(),
                only_name: None,
            },
        )
    }

    fn send(&self, name: &str) -> Sent {
        let sent = Sent::new(pod(name));
        self.pending.sent(&sent.entry, &sent.target);
        sent
    }

    /// The log is empty once the write holds nobody back.
    fn answer(&self, sent: Sent, request: &WriteRequest, reply: Reply) -> Arc<WriteLog> {
        self.pending
            .answered(&sent.entry, &sent.target, request, &reply, PATIENCE);
        sent.log
    }

    fn write(&self, name: &str, reply: Reply) -> Arc<WriteLog> {
        self.answer(self.send(name), &request(Method::PUT, None), reply)
    }

    fn event(&self, name: &str, version: &str) {
        let held = Stamp::of(version);
        self.table.lock().insert(name.into(), held);
        self.pending.applied(&meta(name, "uid", version), false);
    }

    fn delete_event(&self, name: &str, uid: &str, version: &str) {
        self.table.lock().remove(name);
        self.pending.applied(&meta(name, uid, version), true);
    }
}

impl Sent {
    fn new(target: WriteTarget) -> Self {
        let log = Arc::<WriteLog>::default();
        let entry = LoggedWrite::new([log.clone(), log.clone()], String::new(), PATIENCE);
        let entry = Arc::new(entry);
        Self { log, entry, target }
    }
}

fn pods(namespace: &str) -> ResourceCollection {
    ResourceCollection {
        group: String::new(),
        resource: "pods".into(),
        namespace: namespace.into(),
    }
}

fn pod(name: &str) -> WriteTarget {
    WriteTarget::object("a", name)
}

fn meta<'a>(name: &'a str, uid: &'a str, version: &'a str) -> Meta<'a> {
    Meta {
        name: name.into(),
        namespace: "a".into(),
        uid: uid.into(),
        resource_version: version.into(),
        managed_fields: &[],
    }
}

fn request(method: Method, precondition: Option<&str>) -> WriteRequest {
    WriteRequest {
        method,
        collection: pods("a"),
        name: None,
        subresource: None,
        precondition: precondition.map(String::from),
        keeps_labels: false,
        is_dry_run: false,
    }
}

fn stored(version: &str) -> Reply {
    let (name, version) = (String::new(), version.into());
    Reply::Stored {
        uid: "uid".into(),
        name,
        version,
        labels: [("app".into(), "web".into())].into(),
    }
}

fn deleted() -> Reply {
    Reply::Deleted { uid: "uid".into() }
}

fn lists(targets: impl IntoIterator<Item = WriteTarget>) -> Option<NeededList> {
    Some(NeededList::Lists(targets.into_iter().collect()))
}

#[tokio::test(start_paused = true)]
async fn a_stored_version_is_pending_until_any_event_reaches_it() {
    let reflector = Reflector::plain();
    let (first, second) = (
        reflector.write("p", stored("7")),
        reflector.write("q", stored("9")),
    );
    reflector.event("other", "6");
    assert!(!first.is_empty());
    reflector.event("other", "7");
    assert!(first.is_empty() && !second.is_empty());
    reflector.event("other", "10");
    let state = reflector.pending.state.lock();
    assert!(second.is_empty() && state.by_target.is_empty() && state.by_version.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_refusal_a_write_that_changed_nothing_and_an_early_event_leave_nothing_pending() {
    let reflector = Reflector::plain();
    assert!(reflector.write("p", Reply::Rejected).is_empty());
    assert!(reflector.write("q", Reply::NotFound).is_empty());

    let put = request(Method::PUT, None);
    let sent = reflector.send("p");
    reflector.event("p", "6");
    assert!(reflector.answer(sent, &put, stored("5")).is_empty());

    let sent = reflector.send("p");
    reflector.event("p", "7");
    reflector.event("p", "8");
    assert!(reflector.answer(sent, &put, stored("7")).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_version_that_the_watch_had_already_reached_needs_a_list() {
    for version in ["4", "5", "opaque"] {
        let reflector = Reflector::plain();
        let log = reflector.write("q", stored(version));
        reflector.event("q", "6");
        assert!(!log.is_empty());
        assert_eq!(reflector.pending.due_now(), lists([pod("q")]));
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_list_of_the_target_that_began_after_the_reply_settles_a_lost_one() {
    let reflector = Reflector::plain();
    let pending = &reflector.pending;
    let early = pending.begin_list();
    let log = reflector.write("p", Reply::Unknown);
    pending.listed(early, &pod("p"));
    pending.relisted(early, "6");
    pending.listed(pending.begin_list(), &pod("o"));
    pending.listed(pending.begin_list(), &WriteTarget::namespace("0"));
    assert!(!log.is_empty());
    pending.listed(pending.begin_list(), &pod("p"));
    assert!(log.is_empty());

    let log = reflector.write("p", Reply::Unknown);
    pending.listed(pending.begin_list(), &WriteTarget::namespace("a"));
    assert!(log.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_delete_is_pending_until_that_uid_is_gone() {
    let reflector = Reflector::plain();
    let log = reflector.write("p", deleted());
    reflector.event("p", "6");
    reflector.delete_event("p", "an earlier uid", "7");
    advance(EVENT_WAIT).await;
    assert!(!log.is_empty() && reflector.pending.due_now().is_none());
    reflector.delete_event("p", "uid", "8");
    assert!(log.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_delete_whose_event_may_never_come_needs_a_list() {
    let reflector = Reflector::plain();
    reflector.write("q", deleted());
    assert_eq!(reflector.pending.due_now(), None);
    advance(EVENT_WAIT).await;
    assert_eq!(reflector.pending.due_now(), lists([pod("q")]));

    // A relist takes the place of events.
    let reflector = Reflector::plain();
    let began = reflector.pending.begin_list();
    reflector.write("p", deleted());
    reflector.pending.relisted(began, "6");
    assert_eq!(reflector.pending.due_now(), lists([pod("p")]));

    // This reflector began to watch after the write was sent.
    let reflector = Reflector::plain();
    let delete = request(Method::DELETE, None);
    reflector.answer(Sent::new(pod("q")), &delete, deleted());
    assert_eq!(reflector.pending.due_now(), lists([pod("q")]));
}

#[tokio::test(start_paused = true)]
async fn a_conflict_is_pending_until_the_cache_holds_something_newer_than_was_sent() {
    let reflector = Reflector::plain();
    let put = request(Method::PUT, Some("7"));
    let log = reflector.answer(reflector.send("p"), &put, Reply::Conflict);
    for version in ["6", "7"] {
        reflector.event("p", version);
        assert!(!log.is_empty(), "{version}");
    }
    reflector.event("p", "8");
    assert!(log.is_empty());

    let log = reflector.write("p", Reply::NotFound);
    assert!(!log.is_empty());
    reflector.delete_event("p", "uid", "9");
    assert!(log.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_name_that_is_taken_is_pending_until_the_cache_has_it() {
    let reflector = Reflector::plain();
    let post = request(Method::POST, None);
    let create = |name| reflector.answer(reflector.send(name), &post, Reply::Conflict);
    assert!(create("p").is_empty());
    let log = create("q");
    assert!(!log.is_empty());
    reflector.event("q", "6");
    assert!(log.is_empty());
}

#[tokio::test(start_paused = true)]
async fn under_a_selector_a_write_is_listed_once_the_watch_is_quiet() {
    let reflector = Reflector::with_selector("a");
    reflector.write("q", stored("9"));
    advance(EVENT_WAIT).await;
    reflector.event("other", "6");
    assert_eq!(reflector.pending.due_now(), None);
    advance(EVENT_WAIT / 2).await;
    assert_eq!(reflector.pending.due_now(), None);
    advance(EVENT_WAIT / 2).await;
    assert_eq!(reflector.pending.due_now(), lists([pod("q")]));
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_does_not_deliver_in_time_is_replaced_by_a_relist() {
    let reflector = Reflector::plain();
    let began = Instant::now();
    let log = reflector.write("p", stored("9"));
    assert_eq!(reflector.pending.due().await, NeededList::Relist);
    assert!(began.elapsed() >= PATIENCE);
    let pending = &reflector.pending;
    pending.relisted(pending.begin_list(), "6");
    assert!(log.is_empty() && pending.due().now_or_never().is_none());
}

#[tokio::test(start_paused = true)]
async fn many_names_share_a_list_of_their_namespace_and_such_lists_are_spaced() {
    let names = |count: usize| (0..count).map(|n| pod(&n.to_string()));
    let lose = |reflector: &Reflector, targets: Vec<WriteTarget>| {
        for target in targets {
            reflector.write(&target.name.unwrap(), Reply::Unknown);
        }
    };
    let reflector = Reflector::with_selector("");
    let pending = &reflector.pending;
    lose(&reflector, names(MAX_NAMES).collect());
    assert_eq!(pending.due_now(), lists(names(MAX_NAMES)));
    lose(&reflector, vec![pod("z")]);
    let whole = WriteTarget::namespace("a");
    assert_eq!(pending.due_now(), lists([whole.clone()]));
    pending.listed(pending.begin_list(), &whole);
    lose(&reflector, names(MAX_NAMES + 1).collect());
    assert_eq!(pending.due_now(), lists(names(MAX_NAMES)));

    // A create with `generateName` has no name to list by.
    let reflector = Reflector::plain();
    let post = request(Method::POST, None);
    reflector.answer(Sent::new(whole), &post, Reply::Unknown);
    assert_eq!(reflector.pending.due_now(), Some(NeededList::Relist));
}

#[tokio::test(start_paused = true)]
async fn a_failed_cache_holds_nobody_back_until_it_lists_again() {
    let reflector = Reflector::plain();
    let log = reflector.write("p", stored("9"));
    reflector.pending.close();
    assert!(log.is_empty() && reflector.write("p", stored("10")).is_empty());
    reflector.pending.begin_list();
    assert!(!reflector.write("p", stored("11")).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_new_leader_waits_for_a_relist() {
    let reflector = Reflector::plain();
    let Sent { log, entry, .. } = Sent::new(WriteTarget::default());
    reflector.pending.expect_relist(&entry);
    drop(entry);
    assert!(!log.is_empty());
    assert_eq!(reflector.pending.due_now(), Some(NeededList::Relist));
}

#[test]
fn a_reflector_of_one_name_ignores_writes_to_others() {
    let pending = Reflector::new(
        "a",
        Selector {
            is_set: true,
            labels: String::new(),
            only_name: Some("p".into()),
        },
    )
    .pending;
    assert!(pending.may_select(Some("p")) && pending.may_select(None));
    assert!(!pending.may_select(Some("q")));
}
