//! The objects that a run has written, as they stand in the cluster.

use std::collections::BTreeMap;

use futures::future;
use kube_client::Client;
use serde_json::Value;

use crate::{
    Result,
    testing::{
        WriteRecord,
        collection::{Collection, List, VersionsByUid, if_permitted},
        history::{History, WriteKind},
        object,
    },
};

#[derive(Default)]
pub(in crate::testing::explorer) struct Snapshot {
    /// The history, from just before the objects were read.
    pub records: Vec<WriteRecord>,
    pub objects: Vec<ListedObject>,
    /// All that is in the collections which were read, whoever wrote it.
    pub listed: BTreeMap<Collection, VersionsByUid>,
}

pub(in crate::testing::explorer) struct ListedObject {
    pub collection: Collection,
    pub json: Value,
}

impl Snapshot {
    pub(in crate::testing::explorer) async fn read(history: &History) -> Result<Self> {
        // The history is taken first. So an object that is in it and not in a list is gone, and is
        // not one that was made in between.
        let records = history.records();
        // An operator that uses `Faults` as a layer leaves the explorer no client. And a Lease is not
        // worth a list, since only its existence is compared.
        let Some(client) = history.client() else {
            let objects = from_answers(records.iter());
            return Ok(Self {
                records,
                objects,
                listed: BTreeMap::new(),
            });
        };
        let mut objects = from_answers(records.iter().filter(|it| it.collection.holds_leases()));
        let mut written = by_collection(&records);
        written.retain(|writes| !writes[0].collection.holds_leases());
        let lists: Vec<_> = written
            .iter()
            .map(|writes| list_after(&client, writes))
            .collect();
        let mut listed = BTreeMap::new();
        for (writes, list) in written.iter().zip(future::join_all(lists).await) {
            let Some(list) = if_permitted(list)? else {
                objects.extend(from_answers(writes.iter().copied()));
                continue;
            };
            let collection = &writes[0].collection;
            listed.insert(collection.clone(), list.versions());
            for json in list.into_items() {
                if writes.iter().any(|it| it.name == object::name(&json)) {
                    objects.push(ListedObject {
                        collection: collection.clone(),
                        json,
                    });
                }
            }
        }
        Ok(Self {
            records,
            objects,
            listed,
        })
    }

    pub(in crate::testing::explorer) fn operator_writes_to(
        &self,
        object: &ListedObject,
    ) -> impl Iterator<Item = &WriteRecord> {
        self.records
            .iter()
            .filter(|it| it.by_operator() && it.uid == object.uid())
    }
}

impl ListedObject {
    pub(in crate::testing::explorer) fn name(&self) -> &str {
        object::name(&self.json)
    }

    pub(in crate::testing::explorer) fn uid(&self) -> &str {
        object::uid(&self.json)
    }

    pub(in crate::testing::explorer) fn is_being_deleted(&self) -> bool {
        object::is_being_deleted(&self.json)
    }
}

/// Each object as the answer to its last write showed it.
fn from_answers<'a>(records: impl Iterator<Item = &'a WriteRecord>) -> Vec<ListedObject> {
    let latest: BTreeMap<_, _> = records.map(|it| (&it.uid, it)).collect();
    let remains = |it: &&WriteRecord| {
        it.change != WriteKind::Delete && !object::is_being_deleted(it.object())
    };
    let object = |it: &WriteRecord| ListedObject {
        collection: it.collection.clone(),
        json: it.object().clone(),
    };
    latest.into_values().filter(remains).map(object).collect()
}

/// Groups the writes by collection, whichever version of its API they used. No group is empty.
fn by_collection(records: &[WriteRecord]) -> Vec<Vec<&WriteRecord>> {
    let mut written: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for record in records {
        let key = (
            &*record.collection.group,
            record.resource(),
            record.namespace(),
        );
        written.entry(key).or_default().push(record);
    }
    written.into_values().collect()
}

/// Lists the collection of `writes`, in a state that has all of them.
async fn list_after(client: &Client, writes: &[&WriteRecord]) -> Result<List> {
    let collection = &writes[0].collection;
    let versions = writes
        .iter()
        .filter_map(|it| object::version(it.object()).parse().ok());
    let cached = collection
        .list_not_older_than(client, versions.max().unwrap_or(0))
        .await?;
    // The answer to a delete, or to the removal of the last finalizer, has no new version. So the
    // cache may be behind if it still shows such an object.
    let may_be_gone = |json: &Value| {
        let last = writes.iter().rfind(|it| it.uid == object::uid(json));
        last.is_some_and(|it| {
            it.change == WriteKind::Delete || object::is_being_deleted(it.object())
        })
    };
    if cached.items().iter().any(may_be_gone) {
        return collection.list(client).await;
    }
    Ok(cached)
}
