//! The three controllers as they are usually written, bugs and all. Tests show that they fail
//! where ours do not.

use k8s_openapi::api::{
    core::v1::{ConfigMap, Pod},
    rbac::v1::Role,
};
use kube::{Api, Client, ResourceExt};
use kube_steady::tokens::TokenStore;

/// Lists pods, then tokens, and revokes each token without a pod.
pub async fn clean_tokens(
    client: &Client,
    namespace: &str,
    store: &impl TokenStore,
) -> anyhow::Result<()> {
    let pods = Api::<Pod>::namespaced(client.clone(), namespace)
        .list_metadata(&Default::default())
        .await?;
    for token in store.list().await? {
        let named = token.pod().filter(|pod| pod.namespace() == namespace);
        if named.is_some_and(|named| !pods.iter().any(|pod| pod.name_any() == named.name())) {
            store.revoke(&token).await?;
        }
    }
    Ok(())
}

/// Even a careful hand-written projector: it keeps the keys that pods list, but looks only once.
pub async fn project(client: &Client, desired: &ConfigMap) -> anyhow::Result<()> {
    let namespace = desired.namespace().unwrap();
    let pods = Api::<Pod>::namespaced(client.clone(), &namespace)
        .list(&Default::default())
        .await?;
    let volumes = pods.iter().flat_map(|pod| {
        pod.spec
            .iter()
            .flat_map(|spec| spec.volumes.iter().flatten())
    });
    let used: Vec<&String> = volumes
        .flat_map(|it| {
            it.config_map
                .iter()
                .flat_map(|it| it.items.iter().flatten())
        })
        .map(|it| &it.key)
        .collect();
    let api: Api<ConfigMap> = Api::namespaced(client.clone(), &namespace);
    let mut current = api.get(&desired.name_any()).await?;
    let data = current.data.get_or_insert_default();
    data.retain(|key, _| used.contains(&key));
    data.extend(desired.data.clone().unwrap_or_default());
    api.replace(&desired.name_any(), &Default::default(), &current)
        .await?;
    Ok(())
}

/// Takes sources that it could not list, or not yet, for sources that are not there.
pub async fn propagate(client: &Client, parent: &str, children: &[String]) -> anyhow::Result<()> {
    let api = |namespace: &str| Api::<Role>::namespaced(client.clone(), namespace);
    let sources = api(parent)
        .list(&Default::default())
        .await
        .map(|it| it.items)
        .unwrap_or_default();
    for child in children {
        let copies = api(child).list(&Default::default()).await?.items;
        for stray in copies.iter().filter(|copy| {
            !sources
                .iter()
                .any(|source| source.name_any() == copy.name_any())
        }) {
            api(child)
                .delete(&stray.name_any(), &Default::default())
                .await?;
        }
        for source in sources.iter().filter(|source| {
            !copies
                .iter()
                .any(|copy| source.name_any() == copy.name_any())
        }) {
            let mut copy = Role {
                rules: source.rules.clone(),
                ..Role::default()
            };
            copy.metadata.name = Some(source.name_any());
            api(child).create(&Default::default(), &copy).await?;
        }
    }
    Ok(())
}
