//! A real cache, barrier and driver in virtual time, against a small model of the API server.

use std::{collections::BTreeMap, convert::Infallible, sync::Mutex};

use bytes::Bytes;
use futures::stream;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use kube::{Client, client::Body};
use tokio::time::{Instant, sleep, sleep_until};

use super::*;

const KEYS: usize = 3;
const WRITES_OF_A_KEY: usize = 12;

type Answer = Response<UnsyncBoxBody<Bytes, Infallible>>;

/// One committed change. Its version is its place in the history.
#[derive(Clone)]
struct Commit {
    name: String,
    object: Option<Value>,
    /// When watches deliver it.
    arrives: Instant,
}

struct Server {
    random: fastrand::Rng,
    has_selector: bool,
    history: Vec<Commit>,
    /// The version of the last change that each object's key has made.
    written: BTreeMap<String, usize>,
}

impl Server {
    fn version(&self) -> usize {
        self.history.len()
    }

    fn at(&self, name: &str, version: usize) -> Option<&Value> {
        let mut commits = self.history[..version].iter();
        commits.rfind(|it| it.name == name)?.object.as_ref()
    }

    /// What a cache should hold at this version.
    fn selected_at(&self, name: &str, version: usize) -> Option<&Value> {
        let is_selected =
            |it: &&Value| !self.has_selector || it["metadata"]["labels"]["in"] == "yes";
        self.at(name, version).filter(is_selected)
    }

    fn commit(&mut self, name: &str, mut object: Option<Value>) -> Option<Value> {
        if let Some(object) = &mut object {
            let uid = self
                .at(name, self.version())
                .map(|it| it["metadata"]["uid"].clone());
            let version = json!((self.version() + 1).to_string());
            object["metadata"]["uid"] = uid.unwrap_or(version.clone());
            object["metadata"]["resourceVersion"] = version;
            object["metadata"]["namespace"] = "ns".into();
        }
        let lag = [0, 0, 0, 5, 300, 3000, 25_000][self.random.usize(..7)];
        self.history.push(Commit {
            name: name.into(),
            object: object.clone(),
            arrives: Instant::now() + Duration::from_millis(lag),
        });
        object
    }

    fn write(&mut self, method: &str, name: &str, sent: Value) -> (u16, Value) {
        let name = sent["metadata"]["name"].as_str().unwrap_or(name).to_owned();
        let present = self.at(&name, self.version()).cloned();
        let version_of = |object: &Value| object["metadata"]["resourceVersion"].clone();
        let answer = match (method, present) {
            ("POST", Some(_)) => return (409, json!({})),
            ("PUT", Some(present)) if version_of(&present) != version_of(&sent) => {
                return (409, json!({}));
            }
            ("PUT" | "DELETE", None) => return (404, json!({})),
            ("DELETE", Some(present)) => {
                self.commit(&name, None);
                json!({"kind": "Status", "details": {"uid": present["metadata"]["uid"]}})
            }
            _ => self.commit(&name, Some(sent)).unwrap(),
        };
        self.written.insert(name, self.version());
        (200, answer)
    }

    fn list(&self, only: Option<&str>) -> Value {
        let names = (0..KEYS * 2).map(|it| it.to_string());
        let names = names.filter(|name| only.is_none_or(|only| only == name));
        let items: Vec<_> = names
            .filter_map(|name| self.selected_at(&name, self.version()))
            .collect();
        let metadata = json!({"resourceVersion": self.version().to_string()});
        json!({"kind": "ConfigMapList", "metadata": metadata, "items": items})
    }

    /// The line that a watch gets for the change that made this version, if any.
    fn event(&self, version: usize) -> String {
        let name = &self.history[version - 1].name;
        let (kind, object) = match (
            self.selected_at(name, version - 1),
            self.selected_at(name, version),
        ) {
            (_, Some(object)) => ("MODIFIED", object),
            (Some(object), None) => ("DELETED", object),
            (None, None) => return String::new(),
        };
        let mut object = object.clone();
        object["metadata"]["resourceVersion"] = version.to_string().into();
        format!("{}\n", json!({"type": kind, "object": object}))
    }
}

fn answer(code: u16, body: Value) -> Answer {
    let body = Full::from(body.to_string()).boxed_unsync();
    Response::builder().status(code).body(body).unwrap()
}

fn watch(server: Arc<Mutex<Server>>, from: usize, seconds: u64) -> Answer {
    let lines = stream::unfold(from, move |seen| {
        let server = server.clone();
        async move {
            let next = || server.lock().unwrap().history.get(seen).cloned();
            while next().is_none() {
                sleep(Duration::from_millis(20)).await;
            }
            sleep_until(next()?.arrives).await;
            let line = server.lock().unwrap().event(seen + 1);
            Some((Ok(Frame::data(Bytes::from(line))), seen + 1))
        }
    });
    let lines = lines.take_until(sleep(Duration::from_secs(seconds)));
    Response::new(StreamBody::new(lines).boxed_unsync())
}

async fn serve(server: Arc<Mutex<Server>>, request: Request<Body>) -> std::io::Result<Answer> {
    let (head, body) = request.into_parts();
    let query = head.uri.query().unwrap_or_default();
    let param = |name: &str| query.split('&').find_map(|it| it.strip_prefix(name));
    let roll = |sides: u64| server.lock().unwrap().random.u64(..sides);
    if param("watch=").is_some() {
        let from = param("resourceVersion=").unwrap().parse().unwrap();
        return Ok(watch(
            server.clone(),
            from,
            param("timeoutSeconds=").unwrap().parse().unwrap(),
        ));
    }
    let sent = serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap_or_default();
    sleep(Duration::from_millis(roll(30))).await;
    if roll(10) == 0 {
        return Ok(answer(500, json!({})));
    }
    let (code, body) = match head.method.as_str() {
        "GET" => (
            200,
            server
                .lock()
                .unwrap()
                .list(param("fieldSelector=metadata.name%3D")),
        ),
        method => {
            let name = head.uri.path().rsplit('/').next().unwrap();
            server.lock().unwrap().write(method, name, sent)
        }
    };
    sleep(Duration::from_millis(roll(60))).await;
    match roll(12) {
        0 => Err(std::io::Error::other("the reply is lost")),
        1 if head.method != "GET" => std::future::pending().await,
        _ => Ok(answer(code, body)),
    }
}

struct World {
    server: Arc<Mutex<Server>>,
    api: Api<ConfigMap>,
    cache: Cache<ConfigMap>,
    runs: Mutex<[usize; KEYS]>,
    stale_views: Mutex<Vec<String>>,
}

impl World {
    fn held(&self, name: &str) -> Option<Arc<ConfigMap>> {
        self.cache.get(&ObjectRef::new(name).within("ns")).unwrap()
    }

    fn check_view(&self, name: &str) {
        let server = self.server.lock().unwrap();
        let held = self.held(name).map(|it| json!(it.resource_version()));
        let written = server.written.get(name).copied().unwrap_or_default();
        let is_held = |version| {
            let object = server.selected_at(name, version);
            object.map(|it| &it["metadata"]["resourceVersion"]) == held.as_ref()
        };
        if !(written..=server.version()).any(is_held) {
            let stale = format!("{name} was written at {written}, and is held at {held:?}");
            self.stale_views.lock().unwrap().push(stale);
        }
    }

    async fn write(self: Arc<Self>, name: String, choice: u64) {
        let mut map = self.held(&name).as_deref().cloned().unwrap_or_default();
        let is_held = map.metadata.name.replace(name.clone()).is_some();
        let label = if choice.is_multiple_of(3) {
            "no"
        } else {
            "yes"
        };
        map.labels_mut().insert("in".into(), label.into());
        let write = async {
            match choice % 4 {
                0 => drop(self.api.delete(&name, &Default::default()).await),
                _ if is_held => drop(self.api.replace(&name, &Default::default(), &map).await),
                _ => drop(self.api.create(&Default::default(), &map).await),
            }
        };
        drop(tokio::time::timeout(Duration::from_secs(1), write).await);
    }

    /// Each key writes two objects of its own, which a stranger also edits.
    async fn reconcile(key: usize, this: Arc<Self>) -> Result<Action, Error> {
        let names = [key, key + KEYS].map(|it| it.to_string());
        names.iter().for_each(|name| this.check_view(name));
        let roll = |sides: u64| this.server.lock().unwrap().random.u64(..sides);
        // A late event must not take the view back either.
        sleep(Duration::from_millis([0, 0, 4000][roll(3) as usize])).await;
        names.iter().for_each(|name| this.check_view(name));

        let name = names[roll(2) as usize].clone();
        if roll(5) == 0 {
            let mut server = this.server.lock().unwrap();
            let edited = server.at(&name, server.version()).cloned();
            server.commit(&name, edited);
        }
        let write = this.clone().write(name, roll(12));
        match roll(4) {
            0 => tokio::spawn(write).await.unwrap(),
            _ => write.await,
        }
        let runs = &mut this.runs.lock().unwrap()[key];
        *runs += 1;
        Ok(match *runs < WRITES_OF_A_KEY {
            true => Action::requeue(Duration::ZERO),
            false => Action::await_change(),
        })
    }
}

/// The stale views that reconciles met.
async fn play(seed: u64, has_barrier: bool) -> Vec<String> {
    fastrand::seed(seed);
    let mut server = Server {
        random: fastrand::Rng::with_seed(seed),
        has_selector: seed.is_multiple_of(2),
        history: Vec::new(),
        written: BTreeMap::new(),
    };
    server.commit("first", None);
    let selector = if server.has_selector { "in=yes" } else { "" };
    let server = Arc::new(Mutex::new(server));
    let shared = server.clone();
    let client = Client::new(tower::service_fn(move |it| serve(shared.clone(), it)), "ns");
    let barrier = Barrier::new(client.clone());
    let client = if has_barrier {
        barrier.client()
    } else {
        client
    };

    let world = Arc::new(World {
        server,
        api: Api::default_namespaced(client.clone()),
        cache: Cache::builder(client).labels(selector).start(),
        runs: Mutex::default(),
        stale_views: Mutex::default(),
    });
    let outcomes = Driver::for_keys(stream::iter(0..KEYS))
        .watches(&world.cache, |_| None)
        .concurrency(2)
        .drive(World::reconcile, world.clone());
    let reconciled = outcomes.filter(|it| std::future::ready(it.is_ok()));
    let all = reconciled.take(KEYS * WRITES_OF_A_KEY).count();
    let finished = tokio::time::timeout(Duration::from_secs(3600), all).await;
    assert!(finished.is_ok(), "seed {seed}: a key waits for ever");

    sleep(Duration::from_secs(60)).await;
    assert!(
        barrier.caught_up().now_or_never().is_some(),
        "seed {seed}: a write is never forgotten"
    );
    std::mem::take(&mut *world.stale_views.lock().unwrap())
}

#[tokio::test(start_paused = true)]
async fn no_reconcile_sees_a_view_older_than_its_own_writes_and_none_waits_for_ever() {
    for seed in 0..60 {
        assert_eq!(play(seed, true).await, [""; 0], "seed {seed}");
    }
    assert!(
        !play(0, false).await.is_empty(),
        "the model finds nothing without the barrier"
    );
}
