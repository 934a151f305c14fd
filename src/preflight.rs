//! Checks all permissions at once, before they are needed.

mod rules;

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use kube_client::Client;
use serde_json::{Value, json};

use self::rules::Rules;
use crate::{
    Access, Context, Error, ErrorKind, Result,
    internal::{
        client::{Endpoint, ResourceClient, access_retry},
        names,
        text::excerpt,
    },
};

const CONCURRENCY: usize = 8;

/// Asks the API server whether the client's user has all of `access`.
///
/// A cache or reconciler finds one missing permission at a time, when it needs that permission. This finds them all at
/// start-up. It makes one `SelfSubjectRulesReview` for each namespace, and a `SelfSubjectAccessReview` for each verb
/// that those rules do not settle. Every user may create both kinds of review.
///
/// ```no_run
/// # use kube_steady::{Cache, preflight};
/// # use k8s_openapi::api::core::v1::{ConfigMap, Secret};
/// # async fn run(client: kube::Client) -> kube_steady::Result<()> {
/// let secrets = Cache::<Secret>::builder(client.clone()).namespaces(["shop"]).start();
/// let maps = Cache::<ConfigMap>::builder(client.clone()).start();
/// preflight(&client, [secrets.required_access(), maps.required_access()].concat()).await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// One [`Forbidden`](ErrorKind::Forbidden) error that lists every missing permission. Its [RBAC manifest](Error::fix)
/// grants them all. A server that is still starting is asked again.
#[doc(alias("SelfSubjectAccessReview", "can-i"))]
pub async fn preflight(client: &Client, access: impl IntoIterator<Item = Access>) -> Result<()> {
    check_permissions(&client.clone().into(), access.into_iter().collect()).await
}

pub(crate) async fn check_permissions(context: &Context, access: Vec<Access>) -> Result<()> {
    let access = Access::merge(access);
    access
        .iter()
        .filter_map(Access::namespace)
        .try_for_each(names::namespace)?;
    let endpoint = Endpoint::new(
        "authorization.k8s.io",
        "v1",
        "selfsubjectaccessreviews",
        "SelfSubjectAccessReview",
    );
    let reviews = ResourceClient::new(context, endpoint);
    access_retry::retry_before_reporting(&reviews, &access_retry::ignore, || {
        review_all(&reviews, &access)
    })
    .await
}

/// A permission that the authorizer does not grant, and the reason that it gave, if any.
struct DeniedPermission {
    permission: Access,
    reason: String,
}

async fn review_all(reviews: &ResourceClient, access: &[Access]) -> Result<()> {
    if access.is_empty() {
        return Ok(());
    }
    let everywhere = Rules::of(reviews, None).await;
    let mut by_namespace: BTreeMap<Option<String>, Vec<Access>> = BTreeMap::new();
    for permission in access
        .iter()
        .flat_map(Access::each_verb)
        .filter(|it| !everywhere.grant(it))
    {
        by_namespace
            .entry(permission.namespace().map(str::to_owned))
            .or_default()
            .push(permission);
    }
    let answers = stream::iter(by_namespace)
        .map(|(namespace, permissions)| review_namespace(reviews, namespace, permissions));
    let denials: Vec<DeniedPermission> = answers.buffered(CONCURRENCY).try_concat().await?;
    if denials.is_empty() {
        return Ok(());
    }

    let user = user_name(reviews).await?;
    let missing = Access::merge(denials.iter().map(|it| it.permission.clone()));
    let list: Vec<String> = missing.iter().map(Access::to_string).collect();
    let mut message = format!("{user} cannot {}", list.join("; "));
    let reasons: BTreeSet<&str> = denials.iter().map(|it| it.reason.as_str()).collect();
    for reason in reasons.into_iter().filter(|it| !it.is_empty()) {
        message = format!("{message} ({reason})");
    }
    Err(Error::new(ErrorKind::Forbidden, message).denied(&user, missing))
}

async fn review_namespace(
    reviews: &ResourceClient,
    namespace: Option<String>,
    mut permissions: Vec<Access>,
) -> Result<Vec<DeniedPermission>> {
    if namespace.is_some() {
        let rules = Rules::of(reviews, namespace.as_deref()).await;
        permissions.retain(|it| !rules.grant(it));
        // If the rules are complete and the review of one verb agrees with them, the other verbs need no review.
        if let Some(first) = permissions.first().filter(|_| rules.are_complete)
            && let Some(DeniedPermission { reason, .. }) = review(reviews, first.clone()).await?
        {
            let denied = |permission| DeniedPermission {
                permission,
                reason: reason.clone(),
            };
            return Ok(permissions.into_iter().map(denied).collect());
        }
    }
    let answers = stream::iter(permissions).map(|it| review(reviews, it));
    let answers: Vec<_> = answers.buffered(CONCURRENCY).try_collect().await?;
    Ok(answers.into_iter().flatten().collect())
}

async fn review(reviews: &ResourceClient, permission: Access) -> Result<Option<DeniedPermission>> {
    let whole = (permission.resource(), "");
    let (resource, subresource) = permission.resource().split_once('/').unwrap_or(whole);
    let attributes = json!({
        "verb": permission.verbs().next(),
        "group": permission.group(),
        "resource": resource,
        "subresource": subresource,
        "namespace": permission.namespace(),
        "name": permission.name(),
    });
    let question = json!({"spec": {"resourceAttributes": attributes}});
    let answer: Value = reviews.review(&question).await?;
    let status = &answer["status"];
    let words = |field: &str| excerpt(status[field].as_str().unwrap_or_default(), 300);
    let unanswered = |why: &str| {
        let message = format!("the review of \"{permission}\" has no verdict{why}");
        Err(Error::new(ErrorKind::Unavailable, message))
    };
    let outage = words("evaluationError");
    match status["allowed"].as_bool() {
        None => unanswered(""),
        Some(true) => Ok(None),
        // An authorizer that cannot be reached does not allow anything, and has not denied anything either.
        Some(false) if !outage.is_empty() && status["denied"] != true => {
            unanswered(&format!(": {outage}"))
        }
        Some(false) => Ok(Some(DeniedPermission {
            reason: words("reason"),
            permission,
        })),
    }
}

pub(crate) async fn user_name(reviews: &ResourceClient) -> Result<String> {
    let endpoint = Endpoint::new(
        "authentication.k8s.io",
        "v1",
        "selfsubjectreviews",
        "SelfSubjectReview",
    );
    match reviews.sibling(endpoint).review::<Value>(&json!({})).await {
        Ok(answer) => Ok(answer["status"]["userInfo"]["username"]
            .as_str()
            .unwrap_or(UNKNOWN_USER)
            .to_owned()),
        Err(error) if error.is_fatal() => Ok(error.user().unwrap_or(UNKNOWN_USER).to_owned()),
        Err(error) => Err(error),
    }
}

/// Servers before 1.28 do not say who we are. The rest of the manifest is still worth having.
const UNKNOWN_USER: &str = "YOUR-USER";
