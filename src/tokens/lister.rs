//! Shares one token list among the calls that overlap.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{sync::Mutex, time::Instant};

use super::{Token, TokenStore};
use crate::Result;

/// The rest between two lists. A storm of calls costs the store at most eight lists a second.
const REST: Duration = Duration::from_millis(125);

#[derive(Clone)]
pub(super) struct Listed {
    /// Lists are numbered as they begin.
    pub number: u64,
    pub tokens: Arc<[Token]>,
}

struct Latest {
    number: u64,
    ended: Instant,
    tokens: Result<Arc<[Token]>>,
}

#[derive(Default)]
pub(super) struct Lister {
    begun: AtomicU64,
    latest: Mutex<Option<Latest>>,
}

impl Lister {
    /// The number of the last list that has begun.
    pub(super) fn begun(&self) -> u64 {
        self.begun.load(SeqCst)
    }

    /// A list that began after list `after`. If the caller who is fetching it is cancelled, the
    /// next in line takes over.
    pub(super) async fn list(&self, store: &impl TokenStore, after: u64) -> Result<Listed> {
        let mut slot = self.latest.lock().await;
        let latest = match slot.as_mut() {
            Some(latest) if latest.number > after => latest,
            previous => {
                if let Some(rested) = previous
                    .map(|it| it.ended + REST)
                    .filter(|at| *at > Instant::now())
                {
                    tokio::time::sleep_until(rested).await;
                }
                let number = self.begun.fetch_add(1, SeqCst) + 1;
                let tokens = store.list().await.map(Arc::from);
                slot.insert(Latest {
                    number,
                    ended: Instant::now(),
                    tokens,
                })
            }
        };
        Ok(Listed {
            number: latest.number,
            tokens: latest.tokens.clone()?,
        })
    }
}
