//! Asks for all the rules that apply in one namespace, which saves a review for each verb.

use k8s_openapi::api::authorization::v1::{ResourceRule, SelfSubjectRulesReview};
use serde_json::json;

use crate::{
    Access,
    internal::client::{Endpoint, ResourceClient},
};

/// No namespace can have this name, so only what is granted for the whole cluster applies in it.
const NO_NAMESPACE: &str = "-";

/// What the authorizers say that the user may do. A webhook authorizer lists no rules, so a permission that is missing
/// here may still be granted.
#[derive(Default)]
pub(super) struct Rules {
    rules: Vec<ResourceRule>,
    /// Whether every authorizer has given its rules.
    pub are_complete: bool,
}

impl Rules {
    /// If the review fails there are no rules, and the reviews of single verbs will show the cause.
    pub(super) async fn of(api: &ResourceClient, namespace: Option<&str>) -> Self {
        let endpoint = Endpoint::new(
            "authorization.k8s.io",
            "v1",
            "selfsubjectrulesreviews",
            "SelfSubjectRulesReview",
        );
        let question = json!({"spec": {"namespace": namespace.unwrap_or(NO_NAMESPACE)}});
        let answer = api
            .sibling(endpoint)
            .review::<SelfSubjectRulesReview>(&question)
            .await;
        let status = answer.ok().and_then(|it| it.status);
        status.map_or_else(Self::default, |status| Self {
            are_complete: !status.incomplete && status.evaluation_error.is_none(),
            rules: status.resource_rules,
        })
    }

    /// Whether some rule grants `permission`, which has one verb.
    pub(super) fn grant(&self, permission: &Access) -> bool {
        let any_subresource = permission
            .resource()
            .split_once('/')
            .map(|(_, it)| format!("*/{it}"));
        let has = |list: Option<&[String]>, wanted: &str| {
            list.unwrap_or_default()
                .iter()
                .any(|it| it == "*" || it == wanted)
        };
        self.rules.iter().any(|rule| {
            let (resources, names) = (
                rule.resources.as_deref(),
                rule.resource_names.as_deref().unwrap_or_default(),
            );
            permission.verbs().all(|verb| has(Some(&rule.verbs), verb))
                && has(rule.api_groups.as_deref(), permission.group())
                && (has(resources, permission.resource())
                    || any_subresource
                        .as_ref()
                        .is_some_and(|it| has(resources, it)))
                && (names.is_empty() || names.iter().any(|it| Some(&**it) == permission.name()))
        })
    }
}
