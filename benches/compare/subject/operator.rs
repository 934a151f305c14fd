//! A whole operator, which runs until its process ends.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use kube::Client;
use kube_steady::{
    Operator,
    testing::{Fault, Injection, Request},
};
use support::apps::{self, stock};

use super::Inside;
use crate::{
    meter::{Meter, Reading},
    operator::{FLOOR, OURS},
};

const POLL: Duration = Duration::from_millis(100);

/// An operator rests once it has sent nothing and computed nothing for this long.
const REST: Duration = Duration::from_secs(3);

/// More seconds of CPU than this in one poll are work, and not the polling itself.
const BUSY: f64 = 0.005;

/// One measurement of the operator.
pub(super) struct Measurement {
    meter: Meter,
    started: Instant,
    tally: Arc<Mutex<Tally>>,
    _counting: Injection,
}

/// The requests are counted as they go, since a record of them all would weigh on the memory.
struct Tally {
    counts: Reading,
    last_active: Instant,
}

pub(super) async fn obey(
    current: &mut Option<Measurement>,
    inside: &Inside,
    verb: &str,
    argument: &str,
) -> Reading {
    match verb {
        "rest" => return current.as_ref().unwrap().at_rest().await,
        "reset" => *current = Some(Measurement::start(inside)),
        "start" => {
            *current = Some(Measurement::start(inside));
            let client = inside.client.clone();
            let name = argument.to_owned();
            // A thread of its own stands in for the `main` of a real operator.
            let runtime = tokio::runtime::Handle::current();
            std::thread::spawn(move || runtime.block_on(run(client, &name)));
        }
        _ => panic!("unknown order {verb:?}"),
    }
    Reading::new()
}

async fn run(client: Client, name: &str) {
    if name == FLOOR {
        return super::floor::run(client).await;
    }
    if name != OURS {
        return stock::run(client, None, stock::Count::Live).await;
    }
    // The stock operator has no Lease, and the renewals of one would never let the process come to rest.
    let operator = Operator::builder(client, "app-operator")
        .without_lease()
        .build();
    apps::operator::add_to(&operator);
    operator.run_until(std::future::pending()).await.unwrap();
}

impl Measurement {
    fn start(inside: &Inside) -> Self {
        let started = Instant::now();
        let tally = Arc::new(Mutex::new(Tally {
            counts: Reading::new(),
            last_active: started,
        }));
        let counted = tally.clone();
        let faults = inside.faults.clone();
        // It matches no request, so the fault never strikes.
        let count = move |request: &Request| {
            counted.lock().unwrap().add(request);
            faults.clear();
            false
        };
        Self {
            meter: Meter::start(&inside.faults),
            started,
            tally,
            _counting: inside.faults.inject(Fault::Hang, count),
        }
    }

    /// Waits for rest. The wall time ends where the rest began.
    async fn at_rest(&self) -> Reading {
        let asked = Instant::now();
        let mut before = self.meter.stop();
        loop {
            tokio::time::sleep(POLL).await;
            let mut reading = self.meter.stop();
            let mut tally = self.tally.lock().unwrap();
            if reading["cpu"] - before["cpu"] > BUSY {
                tally.last_active = Instant::now();
            }
            if tally.last_active.max(asked).elapsed() >= REST {
                let wall = tally.last_active - self.started;
                reading.insert("wall".into(), wall.as_secs_f64());
                reading.extend(tally.counts.clone());
                return reading;
            }
            before = reading;
        }
    }
}

impl Tally {
    /// Preflight's access reviews are neither writes nor reads.
    fn add(&mut self, request: &Request) {
        let is_first_page = request.param("continue").is_none();
        for (figure, matches) in [
            ("writes", request.is_write()),
            ("gets", request.verb() == "get" && request.name().is_some()),
            ("lists", request.verb() == "list" && is_first_page),
        ] {
            *self.counts.entry(figure.into()).or_default() += f64::from(matches);
        }
        self.last_active = Instant::now();
    }
}
