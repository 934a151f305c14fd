//! Lets the explorer ask an operator's drivers whether they have work left.
//!
//! A driver answers after it has next polled its caches and its queue. So the answer covers every
//! change that a cache had applied when the question was asked.
#![cfg_attr(not(feature = "testing"), allow(dead_code))]

use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

type Question = oneshot::Sender<PendingWork>;

/// What one driver has left to do.
#[derive(Clone, Copy)]
pub(crate) struct PendingWork {
    /// When the next reconcile is due. It is the present while one runs or waits to run.
    pub due: Option<Instant>,
    /// Whether a key waits until a cache has applied a write.
    pub awaits_caches: bool,
}

/// The drivers that use one context.
#[derive(Default)]
pub(crate) struct Drivers(Mutex<Vec<mpsc::UnboundedSender<Question>>>);

/// The questions that wait for one driver.
pub(crate) struct Questions(mpsc::UnboundedReceiver<Question>);

impl Drivers {
    /// Asks each driver. A driver answers only while its stream is polled.
    pub(crate) fn ask(&self) -> Vec<oneshot::Receiver<PendingWork>> {
        let ask = |driver: &mpsc::UnboundedSender<Question>| {
            let (question, answer) = oneshot::channel();
            driver.send(question).ok().map(|()| answer)
        };
        self.0.lock().iter().filter_map(ask).collect()
    }
}

impl Questions {
    /// Adds a driver to each of `lists`.
    pub(crate) fn new<'a>(lists: impl Iterator<Item = &'a Drivers>) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        for list in lists {
            let mut drivers = list.0.lock();
            drivers.retain(|driver| !driver.is_closed());
            drivers.push(sender.clone());
        }
        Self(receiver)
    }

    pub(crate) fn take(&mut self, cx: &mut Context<'_>) -> Vec<Question> {
        let mut questions = Vec::new();
        while let Poll::Ready(Some(question)) = self.0.poll_recv(cx) {
            questions.push(question);
        }
        questions
    }
}
