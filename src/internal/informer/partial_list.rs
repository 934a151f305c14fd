//! Lists of one object or one namespace, which settle writes that the watch has not delivered.

use std::collections::HashMap;

use super::{
    members::{Members, next_epoch},
    source::Source,
};
use crate::{
    Result,
    internal::{
        barrier::{Target, Version},
        client::{Items, refusal},
        json::cursor::Meta,
    },
};

/// The parts of the table that a list has taken past the watch.
///
/// The watch goes on from where it was. Its events for these parts would take them back in time,
/// so they are skipped until it has caught up.
#[derive(Default)]
pub(super) struct PartialLists {
    versions: HashMap<Target, Version>,
    newest: Option<Version>,
}

impl PartialLists {
    /// Lists `target` and applies the result. It is false if only a whole list will do, because
    /// this one cannot be ordered against the watch, which has reached `watched`.
    pub(super) async fn list(
        &mut self,
        source: &Source,
        members: &Members,
        target: &Target,
        watched: &str,
    ) -> Result<bool> {
        let query = match &target.name {
            Some(name) => source.query.clone().with_name(name),
            None => source.query.clone(),
        };
        // No change is applied until the version of the list is known.
        let (epoch, mut changed, mut is_empty) = (next_epoch(), Vec::new(), true);
        let items = Items {
            on_item: &mut |cursor| {
                let (meta, json) = cursor.object()?;
                let mut is_held = true;
                members.each(|store, _| is_held &= store.confirm(epoch, &meta, json));
                changed.extend((!is_held).then(|| json.to_vec()));
                is_empty = false;
                Ok(())
            },
            doubt: &refusal::ignore,
            own_backoff: true,
        };
        let namespace = Some(&*target.namespace).filter(|it| !it.is_empty());
        let version = source.api.list(namespace, &query, items).await?;
        let (Some(version), Some(watched)) = (Version::parse(&version), Version::parse(watched))
        else {
            return Ok(false);
        };
        // A whole list also asks whether the CRD is going, before it lets the last object go.
        let removes_last =
            is_empty && members.ask(|store, handle| store.holds_only(handle, target)) == Some(true);
        if version < watched || removes_last {
            return Ok(false);
        }

        for json in &changed {
            if let Ok(meta) = Meta::parse(json) {
                members.each(|store, handle| store.apply(handle, epoch, &meta, json));
            }
        }
        members.each(|store, handle| store.end_list(handle, target, epoch));
        self.versions.insert(target.clone(), version);
        self.newest = self.newest.max(Some(version));
        Ok(true)
    }

    /// Whether a list has already brought in this event, or something newer.
    pub(super) fn has_passed(&mut self, event: &Meta<'_>) -> bool {
        if self.versions.is_empty() {
            return false;
        }
        let Some(version) = Version::parse(&event.resource_version) else {
            return false;
        };
        if Some(version) > self.newest {
            *self = Self::default();
            return false;
        }
        let targets = [
            Target::object(&event.namespace, &event.name),
            Target::namespace(&event.namespace),
        ];
        let mut listed = targets.iter().filter_map(|it| self.versions.get(it));
        listed.any(|listed| version <= *listed)
    }
}
