//! The objects that a run has written, as they stand in the cluster.

use std::collections::{BTreeMap, BTreeSet};

use futures::future;
use serde_json::Value;

use crate::{
    Result,
    testing::{
        WriteRecord,
        collection::Collection,
        history::{Change, History},
        object,
    },
};

#[derive(Default)]
pub(in crate::testing::explorer) struct Snapshot {
    /// The history, from just before the objects were read.
    pub records: Vec<WriteRecord>,
    pub objects: Vec<Object>,
}

pub(in crate::testing::explorer) struct Object {
    pub collection: Collection,
    pub json: Value,
}

impl Snapshot {
    pub(in crate::testing::explorer) async fn read(history: &History) -> Result<Self> {
        // The history is taken first. So an object that is in it and not in a list is gone, and is
        // not one that was made in between.
        let records = history.records();
        let Some(client) = history.client() else {
            return Ok(Self::from_answers(records));
        };
        let written = written_names(&records);
        let lists = written
            .values()
            .map(|(collection, _)| collection.list(&client));
        let lists = future::try_join_all(lists.collect::<Vec<_>>()).await?;
        let mut objects = Vec::new();
        for ((collection, names), list) in written.into_values().zip(lists) {
            for json in list.into_items() {
                if names.contains(object::name(&json)) {
                    objects.push(Object {
                        collection: collection.clone(),
                        json,
                    });
                }
            }
        }
        Ok(Self { records, objects })
    }

    /// An operator that uses `Faults` as a layer leaves the explorer no client. Each object is then
    /// taken from the answer to its last write.
    fn from_answers(records: Vec<WriteRecord>) -> Self {
        let latest: BTreeMap<_, _> = records.iter().map(|it| (&it.uid, it)).collect();
        let remaining = latest
            .into_values()
            .filter(|it| it.change != Change::Delete && !object::is_being_deleted(it.object()));
        let objects = remaining.map(|it| Object {
            collection: it.collection.clone(),
            json: it.object().clone(),
        });
        Self {
            objects: objects.collect(),
            records,
        }
    }

    pub(in crate::testing::explorer) fn operator_writes_to(
        &self,
        object: &Object,
    ) -> impl Iterator<Item = &WriteRecord> {
        self.records
            .iter()
            .filter(|it| it.by_operator() && it.uid == object.uid())
    }
}

impl Object {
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

/// A collection's group, resource and namespace, which are the same in each version of its API.
type Unversioned<'a> = (&'a str, &'a str, Option<&'a str>);

fn written_names(
    records: &[WriteRecord],
) -> BTreeMap<Unversioned<'_>, (&Collection, BTreeSet<&str>)> {
    let mut written = BTreeMap::new();
    for record in records {
        let collection = &record.collection;
        let key = (&*collection.group, record.resource(), record.namespace());
        let (_, names) = written.entry(key).or_insert((collection, BTreeSet::new()));
        names.insert(record.name());
    }
    written
}
