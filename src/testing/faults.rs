//! Faults between a client and its server, and a record of what was sent.

mod activity;
mod body;
mod fault;
mod leases;
mod request;
mod rule;
mod service;
mod store;
mod watches;

use std::{
    fmt,
    sync::{Arc, Weak},
};

use futures::future;
use http::Response;
use kube_client::{Client, client::Body};
use parking_lot::Mutex;

pub(super) use self::rule::Effect;
use self::{
    activity::Activity,
    body::Flow,
    rule::{FaultRule, HitOnDrop},
    watches::Lag,
};
pub use self::{fault::Fault, request::Request, rule::Injection, service::FaultService};
use super::history::Recorder;
use crate::{internal::idle::Drivers, tokens::TokenStore};

/// A tower layer that injects faults into a kube client's requests, and records them. Clones share
/// their faults and their record. See the [module](super) for an example.
#[derive(Clone, Default)]
pub struct Faults {
    state: Arc<Mutex<FaultsState>>,
    /// Where the answers to writes go. Only the explorer's faults have a recorder, and only they
    /// follow the watches, for which each event must be parsed.
    recorder: Option<Recorder>,
}

/// No matcher is called or dropped while this is locked, since it may call back into [`Faults`].
#[derive(Default)]
struct FaultsState {
    rules: Vec<Arc<FaultRule>>,
    rules_made: usize,
    requests: Vec<Request>,
    /// The response bodies that are still being read, and must hear of a new fault.
    bodies: Vec<Weak<Mutex<Flow>>>,
    activity: Activity,
    /// The drivers of each context from which the present incarnation has sent a request.
    drivers: Vec<Arc<Drivers>>,
    lag: Option<Lag>,
    /// The resources whose watches had no event in a clean run.
    silent: Vec<String>,
    incarnation: Incarnation,
}

/// One life of the operator, from its start to its crash. A client belongs to the incarnation in
/// which it was made, and nothing that it sends afterwards goes anywhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Incarnation(usize);

/// What is left to do once a request's fault has had its say.
enum Decision {
    Send,
    SendAndLose,
    /// The connection breaks, and the request was never sent.
    Break,
    /// The operator has crashed, and this is its last request. The explorer hears of the crash when
    /// the guard is dropped.
    SendLast(HitOnDrop),
    Answer(Response<String>),
}

impl Faults {
    /// No faults yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts this layer around a client, outside its own retries.
    pub fn client(&self, client: Client) -> Client {
        let namespace = client.default_namespace().to_owned();
        self.client_in(client, &namespace)
    }

    /// Puts the same faults and record around a token store. Its calls appear as `list` and
    /// `delete` on the resource `tokens`; a revoke has the namespace and name of the token's pod.
    pub fn store<S: TokenStore>(&self, store: S) -> impl TokenStore + use<S> {
        store::FaultyStore {
            faults: self.clone(),
            incarnation: self.incarnation(),
            store,
        }
    }

    /// Applies `fault` to each request that `matches`. Where several apply, the oldest does.
    /// `matches` may call back into these faults; [`requests`](Self::requests) then includes the
    /// request in question.
    pub fn inject(
        &self,
        fault: Fault,
        matches: impl FnMut(&Request) -> bool + Send + 'static,
    ) -> Injection {
        self.add_rule(Effect::Fault(fault), false, matches)
    }

    /// Applies `fault` to the first request that `matches`.
    pub fn inject_once(
        &self,
        fault: Fault,
        mut matches: impl FnMut(&Request) -> bool + Send + 'static,
    ) -> Injection {
        let mut spent = false;
        self.inject(fault, move |request| {
            if spent {
                return false;
            }
            spent = matches(request);
            spent
        })
    }

    /// Every request so far, in order, whether or not it was sent on.
    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().requests.clone()
    }

    /// The requests so far that would change something. See [`Request::is_write`].
    pub fn writes(&self) -> Vec<Request> {
        let state = self.state.lock();
        let writes = state.requests.iter().filter(|request| request.is_write());
        writes.cloned().collect()
    }

    /// Forgets the requests so far.
    pub fn clear(&self) {
        self.state.lock().requests.clear();
    }

    /// The faults of one run of the explorer.
    pub(super) fn explored(recorder: Recorder) -> Self {
        Self {
            state: Arc::default(),
            recorder: Some(recorder),
        }
    }

    /// As [`client`](Self::client), with another default namespace.
    pub(super) fn client_in(&self, client: Client, namespace: &str) -> Client {
        self.client_with(client, namespace, |client, request| async move {
            client.send(request).await
        })
    }

    /// As [`client_in`](Self::client_in), with `send` between the faults and `client`.
    pub(super) fn client_with<F>(
        &self,
        client: Client,
        namespace: &str,
        send: impl Fn(Client, http::Request<Body>) -> F + Send + 'static,
    ) -> Client
    where
        F: Future<Output = kube_client::Result<Response<Body>>> + Send + 'static,
    {
        let direct = client.clone();
        let inner = tower::service_fn(move |request| send(client.clone(), request));
        Client::new(FaultService::new(self, inner, Some(direct)), namespace)
    }

    /// Adds one of the explorer's faults. Its matcher is shown every request, even one that an
    /// older fault takes, so that both faults of a pair number the requests alike.
    pub(super) fn inject_counting(
        &self,
        effect: Effect,
        matches: impl FnMut(&Request) -> bool + Send + 'static,
    ) -> Injection {
        self.add_rule(effect, true, matches)
    }

    /// Cuts off every client and store made so far. Dropping the operator's future is not enough,
    /// since a task that it spawned may run on for a moment, or for ever.
    pub(super) fn end_incarnation(&self) {
        let mut state = self.state.lock();
        state.incarnation.0 += 1;
        state.drivers.clear();
        state.activity.note_restart();
        state.wake_bodies();
    }

    fn incarnation(&self) -> Incarnation {
        self.state.lock().incarnation
    }

    /// Never completes for an incarnation that has ended. An error instead would let its tasks
    /// spin, or act on the error.
    async fn stop_if_ended(&self, incarnation: Incarnation) {
        if self.incarnation() != incarnation {
            future::pending::<()>().await;
        }
    }

    /// Records a request, and plays the oldest fault that matches it.
    async fn intercept(&self, request: &Request, incarnation: Incarnation) -> Decision {
        self.stop_if_ended(incarnation).await;
        let rules = {
            let mut state = self.state.lock();
            state.requests.push(request.clone());
            state.activity.note_request(request);
            state.rules.clone()
        };
        let Some(rule) = rule::oldest_match(rules, request) else {
            return Decision::Send;
        };

        let fault = match &rule.effect {
            Effect::Fault(fault) => fault,
            Effect::Stall => {
                rule.hang_until(rule.lifted()).await;
                return Decision::Break;
            }
            Effect::CrashBefore => {
                self.end_incarnation();
                rule.hit();
                return future::pending().await;
            }
            Effect::CrashAfter => {
                self.end_incarnation();
                return Decision::SendLast(HitOnDrop(rule));
            }
        };
        if matches!(fault, Fault::Hang) {
            return rule.hang_until(future::pending()).await;
        }
        rule.hit();
        match fault {
            Fault::Delay(delay) => tokio::time::sleep(*delay).await,
            Fault::Pause => rule.lifted().await,
            Fault::Status(code) => return Decision::Answer(fault::status(*code, "injected fault")),
            Fault::Forbidden => return Decision::Answer(fault::status(403, &request.denial())),
            Fault::Respond(response) => return Decision::Answer((**response).clone()),
            Fault::LoseReply => return Decision::SendAndLose,
            Fault::Hang | Fault::HoldEvents | Fault::DropEvents | Fault::CutEvents => {}
        }
        // The operator may have crashed while the request waited.
        self.stop_if_ended(incarnation).await;
        Decision::Send
    }
}

impl FaultsState {
    fn open_bodies(&self) -> impl Iterator<Item = Arc<Mutex<Flow>>> {
        self.bodies.iter().filter_map(Weak::upgrade)
    }

    /// Makes each body look at the faults again.
    fn wake_bodies(&self) {
        for flow in self.open_bodies() {
            if let Some(waker) = flow.lock().waker.take() {
                waker.wake();
            }
        }
    }
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.state.lock();
        f.debug_struct("Faults")
            .field("faults", &state.rules.len())
            .field("requests", &state.requests.len())
            .finish()
    }
}
