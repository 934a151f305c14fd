//! Checks an implementation of a trait against its contract.

use super::{PATIENCE, random_name, wait_for};
use crate::{
    Error, Result,
    pods::{PodInventory, PodRef, Presence},
    tokens::{Token, TokenStore},
};

fn require(holds: bool, rule: &str) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Error::invalid(format!("breaks the contract: {rule}")))
    }
}

/// Checks a [`TokenStore`]. `issue` must make a token for the pod that it is given, with its UID if
/// the store can hold one, and return the token's id. The store may have other tokens; they are
/// left alone, and the tokens that the check made are revoked.
///
/// # Errors
///
/// [`Invalid`](crate::ErrorKind::Invalid), naming the rule that is broken; or the store's own error.
pub async fn check_token_store(
    store: &impl TokenStore,
    issue: impl AsyncFn(PodRef) -> String,
) -> Result<()> {
    let name = random_name("conformance");
    let pod = PodRef::new("default", &name)?.with_uid("0b5e6c0e-3c1f-4f0a-9c55-6f1d2f0f7a11");
    let same_name = pod.clone().with_uid("7d9a2f34-52b8-4d07-8a6e-1c3b5e7f9a22");
    // Two tokens share a pod, and a third shares only its name, to catch a revoke that goes by pod.
    let pods = [pod.clone(), pod, same_name];
    let mut ids = Vec::new();
    for pod in &pods {
        ids.push(issue(pod.clone()).await);
    }

    let has = |listed: &[Token], id: &String| listed.iter().any(|token| token.id() == id);
    let all_listed = || async {
        let listed = store.list().await?;
        let complete = ids.iter().all(|id| has(&listed, id));
        Ok(complete.then_some(listed))
    };
    let listed = wait_for("list to show every token that was issued", all_listed).await?;
    let mut ours = Vec::new();
    for (id, pod) in ids.iter().zip(&pods) {
        let found: Vec<&Token> = listed.iter().filter(|token| token.id() == id).collect();
        require(found.len() == 1, "list gives each token once")?;
        let named = found[0]
            .pod()
            .is_some_and(|it| it.to_string() == pod.to_string() && it.accepts(pod.uid()));
        require(
            named,
            "a token names the pod that it was issued to, with that pod's UID or none",
        )?;
        ours.push(found[0].clone());
    }

    store.revoke(&ours[0]).await?;
    let again = store.revoke(&ours[0]).await;
    require(again.is_ok(), "revoking a token that is already gone is Ok")?;
    let delisted = || async {
        let listed = store.list().await?;
        let gone = !has(&listed, &ids[0]);
        Ok(gone.then_some(listed))
    };
    let listed = wait_for("list to drop a token that was revoked", delisted).await?;
    require(
        has(&listed, &ids[1]) && has(&listed, &ids[2]),
        "revoke touches no other token, not even one of the same pod",
    )?;
    store.revoke(&ours[1]).await?;
    store.revoke(&ours[2]).await
}

/// Checks a [`PodInventory`] that covers `namespace`. `create` must start a pod of the given name
/// there and return its UID; `delete` must remove it at once. Each live read follows a change
/// directly, so an inventory that answers from a cache fails when that cache lags: hold its watch
/// back with [`Fault::HoldEvents`](super::Fault::HoldEvents) to be sure.
///
/// # Errors
///
/// [`Invalid`](crate::ErrorKind::Invalid), naming the rule that is broken; or the inventory's own
/// error.
pub async fn check_pod_inventory(
    pods: &impl PodInventory,
    namespace: &str,
    create: impl AsyncFn(&str) -> String,
    delete: impl AsyncFn(&str),
) -> Result<()> {
    pods.ready(PATIENCE).await?;
    let name = random_name("conformance");
    let mut asked = PodRef::new(namespace, &name)?;
    // From the second round on, the question carries the UID of an earlier pod of that name.
    for _ in 0..5 {
        require(
            pods.lookup(&asked).await? == Presence::Absent,
            "lookup says Absent as soon as a pod is gone",
        )?;
        let listed = pods.list(namespace).await?;
        require(
            listed.iter().all(|pod| pod.name() != name),
            "list drops a pod as soon as it is gone",
        )?;

        let created = asked.clone().with_uid(create(&name).await);
        let found = pods.lookup(&asked).await?;
        require(
            found == Presence::Present(created.clone()),
            "lookup finds a pod, with its own UID, as soon as it is created",
        )?;
        let listed = pods.list(namespace).await?;
        require(
            listed.contains(&created),
            "list has a pod, with its UID, as soon as it is created",
        )?;
        require(
            listed.iter().all(|pod| pod.namespace() == namespace),
            "list has only the pods of its namespace",
        )?;

        delete(&name).await;
        asked = created;
    }
    Ok(())
}
