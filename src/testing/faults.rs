//! Faults between a client and its server, and a record of what was sent.

mod request;
mod service;
mod store;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::Waker,
    time::Duration,
};

use futures::future;
use http::{Response, StatusCode};
use kube_client::Client;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{sync::watch, time::Instant};
use tower::Layer;

pub use self::{request::Request, service::FaultService};
use crate::tokens::TokenStore;

/// What happens to a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Fault {
    /// It is sent after this long.
    Delay(Duration),
    /// It is sent when the [`Injection`] is dropped.
    Pause,
    /// It is never sent and never answered.
    Hang,
    /// It is not sent, and is answered with a Kubernetes `Status` of this code.
    Status(u16),
    /// It is not sent, and is answered as RBAC would refuse it.
    Forbidden,
    /// It is not sent, and gets exactly this answer.
    Respond(Box<Response<String>>),
    /// It is sent and served, and then the connection fails.
    LoseReply,
    /// Its answer's body stops arriving until the [`Injection`] is dropped: a watch lags, as if the
    /// connection were a black hole. This and the next two also hit watches that are already open.
    HoldEvents,
    /// Its watch events are lost.
    DropEvents,
    /// Its answer's body breaks off.
    CutEvents,
}

impl Fault {
    /// [`Respond`](Self::Respond), with a status code and a body.
    pub fn respond(code: u16, body: impl Into<String>) -> Self {
        Self::Respond(Box::new(response(code, body.into())))
    }

    fn hits_the_body(&self) -> bool {
        matches!(self, Self::HoldEvents | Self::DropEvents | Self::CutEvents)
    }
}

/// A tower layer that injects faults into a kube client's requests, and records them. Clones share
/// their faults and their record. See the [module](super) for an example.
#[derive(Clone, Default)]
pub struct Faults(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    rules: Vec<Rule>,
    rules_made: usize,
    requests: Vec<Request>,
    /// The bodies that wait for their next frame, and must hear of a new fault.
    bodies: Vec<std::sync::Weak<Mutex<Option<Waker>>>>,
    in_flight: usize,
    last_activity: Option<Instant>,
}

struct Rule {
    id: usize,
    fault: Fault,
    matches: Box<dyn FnMut(&Request) -> bool + Send>,
    tally: Arc<Tally>,
}

#[derive(Default)]
struct Tally {
    hits: watch::Sender<usize>,
    hanging: AtomicUsize,
    lifted: watch::Sender<bool>,
}

/// A fault that is in force until this is dropped.
#[must_use = "the fault ends when this is dropped"]
pub struct Injection {
    faults: Faults,
    id: usize,
    tally: Arc<Tally>,
}

/// What is left to do once a request's fault has had its say.
enum Verdict {
    Send,
    SendAndLose,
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
        let inner = tower::service_fn(move |request| {
            let client = client.clone();
            async move { client.send(request).await }
        });
        Client::new(self.layer(inner), namespace)
    }

    /// Puts the same faults and record around a token store. Its calls appear as `list` and `delete`
    /// on the resource `tokens`; a revoke has the namespace and name of the token's pod.
    pub fn store<S: TokenStore>(&self, store: S) -> impl TokenStore + use<S> {
        store::FaultyStore {
            faults: self.clone(),
            store,
        }
    }

    /// Applies `fault` to each request that `matches`. Where several apply, the oldest does.
    pub fn inject(
        &self,
        fault: Fault,
        matches: impl FnMut(&Request) -> bool + Send + 'static,
    ) -> Injection {
        let (mut state, tally) = (self.0.lock(), Arc::<Tally>::default());
        state.rules_made += 1;
        let id = state.rules_made;
        state.rules.push(Rule {
            id,
            fault,
            matches: Box::new(matches),
            tally: tally.clone(),
        });
        state.wake_bodies();
        Injection {
            faults: self.clone(),
            id,
            tally,
        }
    }

    /// Applies `fault` to the first request that `matches`.
    pub fn inject_once(
        &self,
        fault: Fault,
        mut matches: impl FnMut(&Request) -> bool + Send + 'static,
    ) -> Injection {
        let mut spent = false;
        self.inject(fault, move |request| {
            !spent && matches(request) && !std::mem::replace(&mut spent, true)
        })
    }

    /// Every request so far, in order, whether or not it was sent on.
    pub fn requests(&self) -> Vec<Request> {
        self.0.lock().requests.clone()
    }

    /// The requests so far that would change something. See [`Request::is_write`].
    pub fn writes(&self) -> Vec<Request> {
        self.0
            .lock()
            .requests
            .iter()
            .filter(|request| request.is_write())
            .cloned()
            .collect()
    }

    /// Forgets the requests so far.
    pub fn clear(&self) {
        self.0.lock().requests.clear();
    }

    /// How long no request has been waiting for the server.
    pub(super) fn quiet_for(&self) -> Duration {
        let state = self.0.lock();
        state
            .last_activity
            .filter(|_| state.in_flight == 0)
            .map(|at| at.elapsed())
            .unwrap_or_default()
    }

    async fn intercept(&self, request: &Request) -> Verdict {
        let hit = {
            let mut state = self.0.lock();
            state.requests.push(request.clone());
            state.last_activity = Some(Instant::now());
            let mut rules = state
                .rules
                .iter_mut()
                .filter(|rule| !rule.fault.hits_the_body());
            rules.find_map(|rule| {
                (rule.matches)(request).then(|| (rule.fault.clone(), rule.tally.clone()))
            })
        };
        let Some((fault, tally)) = hit else {
            return Verdict::Send;
        };
        let _hanging = matches!(fault, Fault::Hang).then(|| Hanging::new(&tally));
        tally.hits.send_modify(|hits| *hits += 1);
        match fault {
            Fault::Delay(delay) => tokio::time::sleep(delay).await,
            Fault::Pause => drop(tally.lifted.subscribe().wait_for(|lifted| *lifted).await),
            Fault::Hang => future::pending().await,
            Fault::Status(code) => return Verdict::Answer(status(code, "injected fault")),
            Fault::Forbidden => return Verdict::Answer(status(403, &request.denial())),
            Fault::Respond(response) => return Verdict::Answer(*response),
            Fault::LoseReply => return Verdict::SendAndLose,
            Fault::HoldEvents | Fault::DropEvents | Fault::CutEvents => {}
        }
        Verdict::Send
    }

    async fn track<T>(&self, request: impl Future<Output = T>) -> T {
        self.0.lock().in_flight += 1;
        let _done = InFlight(self);
        request.await
    }
}

impl State {
    fn wake_bodies(&mut self) {
        self.bodies.retain(|body| {
            body.upgrade()
                .map(|waker| waker.lock().take().map(Waker::wake))
                .is_some()
        });
    }
}

struct InFlight<'a>(&'a Faults);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.in_flight -= 1;
        state.last_activity = Some(Instant::now());
    }
}

struct Hanging<'a>(&'a Tally);

impl<'a> Hanging<'a> {
    fn new(tally: &'a Tally) -> Self {
        tally.hanging.fetch_add(1, SeqCst);
        Self(tally)
    }
}

impl Drop for Hanging<'_> {
    fn drop(&mut self) {
        self.0.hanging.fetch_sub(1, SeqCst);
    }
}

impl Injection {
    /// How many requests it has hit.
    pub fn hits(&self) -> usize {
        *self.tally.hits.borrow()
    }

    /// Waits until it has hit a request.
    pub async fn reached(&self) {
        drop(self.tally.hits.subscribe().wait_for(|hits| *hits > 0).await);
    }

    /// Whether a client still waits for a request that hangs.
    pub(super) fn is_hanging(&self) -> bool {
        self.tally.hanging.load(SeqCst) > 0
    }
}

impl Drop for Injection {
    fn drop(&mut self) {
        let mut state = self.faults.0.lock();
        state.rules.retain(|rule| rule.id != self.id);
        state.last_activity = Some(Instant::now());
        state.wake_bodies();
        self.tally.lifted.send_replace(true);
    }
}

fn response(code: u16, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() =
        StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response
}

fn status(code: u16, message: &str) -> Response<String> {
    let reason = StatusCode::from_u16(code)
        .ok()
        .and_then(|it| it.canonical_reason())
        .unwrap_or_default()
        .replace(' ', "");
    let status = json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "reason": reason, "message": message});
    response(code, status.to_string())
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.0.lock();
        f.debug_struct("Faults")
            .field("faults", &state.rules.len())
            .field("requests", &state.requests.len())
            .finish()
    }
}

impl fmt::Debug for Injection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Injection")
            .field("hits", &self.hits())
            .finish_non_exhaustive()
    }
}
