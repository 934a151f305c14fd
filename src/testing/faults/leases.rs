//! Frees the Leases of an operator that has crashed, so that its successor need not wait them out.

use std::collections::BTreeSet;

use kube_client::api::{Patch, PatchParams};
use serde_json::json;

use super::Faults;

impl Faults {
    /// Frees each Lease that the operator has written.
    pub(in crate::testing) async fn expire_leases(&self) {
        let Some(client) = self.recorder.as_ref().and_then(|it| it.history.client()) else {
            return;
        };
        let mut requests = self.requests();
        requests.retain(|request| request.collection().holds_leases());
        // A create has no name in its path, but a candidate reads a Lease before it creates it.
        let written = requests
            .iter()
            .filter(|it| it.is_write())
            .flat_map(|write| {
                let same = move |it: &&super::Request| {
                    it.namespace() == write.namespace()
                        && write.name().is_none_or(|name| it.name() == Some(name))
                };
                requests
                    .iter()
                    .filter(same)
                    .filter_map(|it| Some((it.collection(), it.name()?)))
            });
        let free = Patch::Merge(json!({"spec": {"holderIdentity": ""}}));
        for (leases, name) in BTreeSet::from_iter(written) {
            // A Lease that cannot be freed only makes the run slower.
            drop(
                leases
                    .api(&client)
                    .patch(name, &PatchParams::default(), &free)
                    .await,
            );
        }
    }
}
