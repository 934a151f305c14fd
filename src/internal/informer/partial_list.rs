//! Lists of one object or one namespace. They bring in this process's writes that the watch has not delivered.

use std::collections::HashMap;

use super::{
    members::{Members, next_epoch},
    source::WatchSource,
};
use crate::{
    Result,
    internal::{
        barrier::{Version, WriteTarget},
        client::{Items, access_retry},
        json::cursor::Meta,
    },
};

/// The objects and namespaces for which a list has put the table ahead of the watch.
///
/// The watch continues from where it was. Its events for these objects would replace newer versions by older ones,
/// so they are skipped until the watch has caught up.
#[derive(Default)]
pub(super) struct PartialLists {
    versions: HashMap<WriteTarget, Version>,
    newest: Option<Version>,
}

impl PartialLists {
    /// Lists `target` and applies the result. `watched` is the resource version that the watch has reached. Returns
    /// false if a full list is needed instead, for example because this list cannot be ordered against `watched`.
    pub(super) async fn list(
        &mut self,
        source: &WatchSource,
        members: &Members,
        target: &WriteTarget,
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
            on_retry: &access_retry::ignore,
            own_backoff: true,
        };
        let namespace = Some(&*target.namespace).filter(|it| !it.is_empty());
        let version = source.api.list(namespace, &query, items).await?;
        let (Some(version), Some(watched)) = (Version::parse(&version), Version::parse(watched))
        else {
            return Ok(false);
        };
        // Only a full list may remove the last object, because it first checks whether the CRD is being deleted.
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
            WriteTarget::object(&event.namespace, &event.name),
            WriteTarget::namespace(&event.namespace),
        ];
        let mut listed = targets.iter().filter_map(|it| self.versions.get(it));
        listed.any(|listed| version <= *listed)
    }
}
