//! One step: what the user applies or deletes.

use kube_client::{Client, api::DeleteParams};

use crate::{
    Error, Result,
    testing::{
        collection::delete,
        explorer::{compare::NAMESPACE, subject::Existence},
        failed_to,
        yaml::{self, Document, Kinds},
    },
};

pub(super) struct UserStep {
    pub verb: Verb,
    pub yaml: String,
}

#[derive(Clone, Copy)]
pub(super) enum Verb {
    Apply,
    Delete,
}

impl UserStep {
    /// The step's objects, in the run whose namespace is the default of `client`.
    pub(super) async fn resolve(&self, client: &Client, kinds: &Kinds) -> Result<Vec<Document>> {
        let mut documents = Vec::new();
        for object in yaml::parse(&self.yaml.replace(NAMESPACE, client.default_namespace()))? {
            let document = kinds.resolve(client, object).await?;
            if document.name.is_empty() {
                return Err(Error::invalid("an object has no metadata.name"));
            }
            documents.push(document);
        }
        if documents.is_empty() {
            return Err(Error::invalid("it has no objects"));
        }
        Ok(documents)
    }

    pub(super) async fn make(&self, documents: &[Document]) -> Result<()> {
        for document in documents {
            match self.verb {
                Verb::Apply => document.apply().await?,
                Verb::Delete => {
                    delete(&document.api, &document.name, DeleteParams::background()).await?
                }
            }
        }
        Ok(())
    }
}

pub(super) async fn presence(documents: &[Document]) -> Result<Vec<Existence>> {
    let mut presence = Vec::new();
    for Document { api, name, .. } in documents {
        presence.push(match api.get_metadata(name).await {
            Ok(it) if it.metadata.deletion_timestamp.is_some() => Existence::Terminating,
            Ok(_) => Existence::Live,
            Err(kube_client::Error::Api(status)) if status.code == 404 => Existence::Absent,
            Err(error) => return Err(failed_to(&format!("read {name:?}"))(error)),
        });
    }
    Ok(presence)
}
