//! The objects that a run has written, as they stand in the cluster.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use kube_client::{
    Client,
    api::{DeleteParams, Patch, Preconditions},
};
use serde_json::{Value, json};

use crate::{
    Result,
    testing::{
        WriteRecord,
        collection::{Collection, delete},
        failed_to,
        history::{Change, History},
        yaml::text,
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
        let mut objects = Vec::new();
        if records.is_empty() {
            return Ok(Self::default());
        }
        let client = history.client().ok_or_else(|| {
            crate::Error::invalid("to be compared, an operator must use Faults::client")
        })?;
        for (collection, names) in written_names(&records).values() {
            for json in collection.list(&client).await?.items() {
                if names.contains(text(&json["metadata"]["name"])) {
                    objects.push(Object {
                        collection: (*collection).clone(),
                        json: json.clone(),
                    });
                }
            }
        }
        Ok(Self { records, objects })
    }

    /// Deletes each object whose owners are all gone. An owner that the run never wrote was not
    /// looked for, and counts as present.
    pub(super) async fn collect_garbage(&self, client: &Client) -> Result<()> {
        let mut gone: HashSet<&str> = self.records.iter().map(|it| &*it.uid).collect();
        for object in &self.objects {
            gone.remove(object.uid());
        }
        for object in self.objects.iter().filter(|it| !it.is_terminating()) {
            let Some(owners) = object.json["metadata"]["ownerReferences"].as_array() else {
                continue;
            };
            if !owners.is_empty() && owners.iter().all(|it| gone.contains(text(&it["uid"]))) {
                // The operator may have adopted it since it was read.
                let version = text(&object.json["metadata"]["resourceVersion"]);
                let params = DeleteParams::background().preconditions(Preconditions {
                    uid: Some(object.uid().to_owned()),
                    resource_version: Some(version.to_owned()),
                });
                delete(&object.collection.api(client), object.name(), params).await?;
            }
        }
        Ok(())
    }

    /// Removes what the run created, finalizers and all, so that the next run does not meet it.
    pub(in crate::testing::explorer) async fn remove_created(&self, client: &Client) -> Result<()> {
        let creates = self.records.iter().filter(|it| it.change == Change::Create);
        let created: HashSet<&str> = creates.map(|it| &*it.uid).collect();
        for object in self.objects.iter().filter(|it| created.contains(it.uid())) {
            // With no controller manager a Namespace would terminate for ever, and be of no use.
            if object.collection.resource == "namespaces" {
                continue;
            }
            let api = object.collection.api(client);
            let patch = Patch::Merge(json!({"metadata": {"finalizers": null}}));
            match api.patch(object.name(), &Default::default(), &patch).await {
                Ok(_) => {}
                Err(kube_client::Error::Api(status)) if status.code == 404 => continue,
                Err(error) => return Err(failed_to("remove a finalizer")(error)),
            }
            let at_once = DeleteParams::background().grace_period(0);
            delete(&api, object.name(), at_once).await?;
        }
        Ok(())
    }
}

impl Object {
    pub(super) fn name(&self) -> &str {
        text(&self.json["metadata"]["name"])
    }

    pub(super) fn uid(&self) -> &str {
        text(&self.json["metadata"]["uid"])
    }

    pub(super) fn is_terminating(&self) -> bool {
        !self.json["metadata"]["deletionTimestamp"].is_null()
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
