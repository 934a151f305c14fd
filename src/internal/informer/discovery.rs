//! Distinguishes a kind that has no objects from a kind whose CRD is being deleted.
//!
//! While a CRD is being deleted, its objects are removed one by one, and for a while lists succeed and are empty.
//! Only discovery shows the deletion: the server withdraws the verb `create`.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;

use crate::{
    ErrorKind,
    internal::{client::ResourceClient, kinds},
};

const TIMEOUT: Duration = Duration::from_secs(2);

/// What discovery says of a resource.
#[derive(PartialEq)]
pub(super) enum Served {
    /// It is served, or discovery does not answer.
    Presumably,
    BeingDeleted,
    Unlisted,
}

pub(super) async fn served(api: &ResourceClient) -> Served {
    let endpoint = &api.endpoint;
    let may_be_custom = !kinds::is_built_in(&endpoint.group);
    let Some(path) = endpoint.group_path().ok().filter(|_| may_be_custom) else {
        return Served::Presumably;
    };
    let quick = api.clone().with_timeout(api.timeout.min(TIMEOUT));
    let resources = match quick.get_path::<APIResourceList>(path).await {
        Ok(discovery) => discovery.resources,
        Err(error) if error.kind() == ErrorKind::NotServed => Vec::new(),
        Err(_) => return Served::Presumably,
    };
    let Some(resource) = resources.iter().find(|it| it.name == endpoint.resource) else {
        return Served::Unlisted;
    };
    let offers = |verb: &str| resource.verbs.iter().any(|it| it == verb);
    if offers("deletecollection") && !offers("create") && !offers("update") {
        Served::BeingDeleted
    } else {
        Served::Presumably
    }
}
