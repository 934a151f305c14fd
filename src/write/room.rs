//! Finds out whether an object that may be deleted holds the port, address or quota that its replacement needs.

use serde_json::Value;

use super::step::WriteStep;
use crate::{Error, ErrorKind, Result, internal::client::Endpoint};

impl WriteStep<'_> {
    /// The position of the object in `old` to delete first, so that `new` can be created. `rejection` is the server's
    /// answer to a create of `new`.
    ///
    /// # Errors
    ///
    /// The reason why `new` would be rejected even if all of `old` were gone.
    pub(crate) async fn find_holder(
        &self,
        rejection: Error,
        mut new: Value,
        old: &[Value],
    ) -> Result<usize> {
        let kind = &self.api.endpoint;
        if !lacks_address(&rejection) {
            // The server checks quotas last, so a rejection over a quota shows that the object is valid.
            return holder_of_quota(&rejection, kind, old).ok_or(rejection);
        }
        let needed = addresses(&new);
        let holds_one = |it: &Value| addresses(it).iter().any(|it| needed.contains(it));
        let holder = old.iter().position(holds_one).ok_or(rejection)?;
        // The server allocates before it validates, so it is asked again without what `old` holds.
        drop_addresses(
            &mut new,
            &old.iter().flat_map(addresses).collect::<Vec<_>>(),
        );
        match self.check_create(new).await {
            Err(error) if holder_of_quota(&error, kind, old).is_none() => Err(error),
            _ => Ok(holder),
        }
    }
}

/// Whether a create was rejected because it asks for a port or an address that another Service holds.
pub(crate) fn lacks_address(rejection: &Error) -> bool {
    let causes = rejection.causes();
    !causes.is_empty()
        && causes
            .iter()
            .all(|it| it.message.contains("already allocated"))
}

pub(crate) fn is_over_quota(rejection: &Error) -> bool {
    rejection.kind() == ErrorKind::Rejected
        && rejection
            .message()
            .contains("is forbidden: exceeded quota: ")
}

/// The position of an object in `old` that uses the quota which `rejection` names. Returns `None` if deleting all of
/// `old` would not free enough of that quota.
fn holder_of_quota(rejection: &Error, kind: &Endpoint, old: &[Value]) -> Option<usize> {
    // The message ends as in "requested: pods=1, used: pods=3, limited: pods=3".
    let amounts = |label: &str| {
        let list = rejection
            .message()
            .split_once(label)?
            .1
            .split(", ")
            .next()?;
        let amounts = list.split(',').map(|it| {
            it.split_once('=')
                .and_then(|(name, amount)| Some((name, quantity(amount)?)))
        });
        amounts
            .collect::<Option<Vec<_>>>()
            .filter(|_| is_over_quota(rejection))
    };
    let (requested, used, limited) = (
        amounts("requested: ")?,
        amounts("used: ")?,
        amounts("limited: ")?,
    );
    for (((resource, requested), (_, used)), (_, limit)) in requested.iter().zip(used).zip(limited)
    {
        let freed: f64 = old.iter().map(|it| usage(kind, it, resource)).sum();
        // The margin allows for rounding.
        if freed * (1.0 + 1e-9) < requested + used - limit {
            return None;
        }
    }
    old.iter().position(|it| {
        requested
            .iter()
            .any(|(resource, _)| usage(kind, it, resource) > 0.0)
    })
}

/// Leaves it to the server to choose the ports and addresses that are among `held`.
fn drop_addresses(service: &mut Value, held: &[Value]) {
    let spec = &mut service["spec"];
    let is_held = |it: &Value| {
        held.contains(it)
            || it
                .as_array()
                .is_some_and(|all| all.iter().any(|it| held.contains(it)))
    };
    for field in ["healthCheckNodePort", "clusterIP", "clusterIPs"] {
        spec.get_mut(field)
            .filter(|it| is_held(it))
            .map(Value::take);
    }
    for port in spec["ports"].as_array_mut().into_iter().flatten() {
        port.get_mut("nodePort")
            .filter(|it| is_held(it))
            .map(Value::take);
    }
}

fn addresses(service: &Value) -> Vec<Value> {
    let spec = &service["spec"];
    let fixed = node_ports(service)
        .chain([&spec["healthCheckNodePort"], &spec["clusterIP"]])
        .chain(spec["clusterIPs"].as_array().into_iter().flatten());
    fixed
        .filter(|it| !it.is_null() && **it != "None" && **it != "" && **it != 0)
        .cloned()
        .collect()
}

fn node_ports(service: &Value) -> impl Iterator<Item = &Value> {
    service["spec"]["ports"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|port| port.get("nodePort"))
}

/// How much of a quota's `resource` an object takes.
fn usage(kind: &Endpoint, object: &Value, resource: &str) -> f64 {
    let has_ended = matches!(
        object["status"]["phase"].as_str(),
        Some("Succeeded" | "Failed")
    );
    let (list, name) = resource
        .split_once('.')
        .filter(|(list, _)| matches!(*list, "requests" | "limits"))
        .unwrap_or(("requests", resource));
    let amount = |holder: &Value| {
        holder["resources"][list][name]
            .as_str()
            .and_then(quantity)
            .unwrap_or_default()
    };
    match (&*kind.to_string(), resource) {
        (own, _) if resource.strip_prefix("count/") == Some(own) => 1.0,
        ("pods", _) if has_ended => 0.0,
        (own, _) if own == resource => 1.0,
        ("services", "services.nodeports") => node_ports(object).count() as f64,
        ("services", "services.loadbalancers") => {
            f64::from(object["spec"]["type"] == "LoadBalancer")
        }
        ("pods", _) => object["spec"]["containers"]
            .as_array()
            .into_iter()
            .flatten()
            .map(amount)
            .sum(),
        ("persistentvolumeclaims", _) => amount(&object["spec"]),
        _ => 0.0,
    }
}

/// The value of a quantity in the canonical form that the server prints.
fn quantity(text: &str) -> Option<f64> {
    if let Ok(number) = text.parse() {
        return Some(number);
    }
    let (number, suffix) = text.split_at(text.find(|it: char| it.is_ascii_alphabetic())?);
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
        .iter()
        .zip(1..)
        .map(|(it, power)| (*it, 1024_f64.powi(power)));
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]
        .iter()
        .zip(-3..)
        .map(|(it, power)| (*it, 1000_f64.powi(power)));
    let (_, factor) = binary.chain(decimal).find(|(it, _)| *it == suffix)?;
    Some(number.parse::<f64>().ok()? * factor)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_child_goes_only_if_the_unwanted_ones_hold_enough_of_the_quota() {
        let pods = Endpoint::new("", "v1", "pods", "Pod");
        let pod = |cpu: &str| json!({"spec": {"containers": [{"resources": {"requests": {"cpu": cpu}}}]}});
        let unwanted = [json!({}), pod("300m"), pod("200m")];
        for (requested, expected) in [("500m", Some(1)), ("600m", None)] {
            let message = format!(
                r#"pods "a" is forbidden: exceeded quota: q, requested: requests.cpu={requested}, used: requests.cpu=1, limited: requests.cpu=1"#
            );
            let rejection = Error::new(ErrorKind::Rejected, message);
            assert_eq!(holder_of_quota(&rejection, &pods, &unwanted), expected);
        }
    }
}
