//! A sweep of Vault's tokens, by the reaper or by a loop.

use kube_steady::{Reason, pods::Pods, tokens::TokenReaper, vault::VaultTokens};
use support::vault::{Admin, ROOT, clean_by_hand};

use super::Inside;
use crate::meter::{Meter, Reading};

#[derive(Default)]
pub struct Sweeper(Option<TokenReaper<VaultTokens, Pods>>);

impl Sweeper {
    /// The argument of `loop` is how many lookups are in flight at once.
    pub async fn obey(&mut self, inside: &Inside, verb: &str, argument: &str) -> Reading {
        let text = |name: &str| inside.setup[name].as_str().unwrap();
        let vault = Admin {
            address: text("vault").into(),
            token: ROOT.into(),
        };
        // A reaper pauses between two lists, and sweeps are a minute apart.
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        let meter = Meter::start(&inside.faults);
        let kept = if verb == "loop" {
            let in_flight = argument.parse().unwrap();
            clean_by_hand(&inside.client, &vault, text("mount"), in_flight).await
        } else {
            let reaper = self.0.get_or_insert_with(|| {
                let pods = Pods::builder(inside.client.clone()).start();
                TokenReaper::new(vault.client().tokens([text("mount")]), pods)
            });
            reaper.sweep().await.unwrap().count(Reason::Current)
        };
        let mut reading = meter.stop();
        reading.insert("kept".into(), kept as f64);
        reading
    }
}
