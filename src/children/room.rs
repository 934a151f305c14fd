//! Tells whether an unwanted child holds the very port, address or quota that its successor needs.

use serde_json::Value;

use crate::{Error, internal::client::Endpoint, write::recreate::lacks_room};

/// What a desired child could not get.
pub(super) enum Shortage {
    /// The fixed node ports and addresses of a Service.
    Addresses(Vec<Value>),
    /// Each resource of a quota that is exceeded, and by how much.
    Quota(Vec<(String, f64)>),
}

impl Shortage {
    /// `refusal` is the server's answer to a create of `desired`.
    pub(super) fn of(refusal: &Error, desired: &Value) -> Option<Self> {
        if !lacks_room(refusal) {
            return None;
        }
        if !refusal.causes().is_empty() {
            return Some(Self::Addresses(addresses(desired)));
        }
        // The message ends as in "requested: pods=1, used: pods=3, limited: pods=3".
        let amounts = |label: &str| {
            let list = refusal.message().split_once(label)?.1.split(", ").next()?;
            list.split(',')
                .map(|it| {
                    it.split_once('=')
                        .and_then(|(name, amount)| Some((name, quantity(amount)?)))
                })
                .collect::<Option<Vec<_>>>()
        };
        let (requested, used, limited) = (
            amounts("requested: ")?,
            amounts("used: ")?,
            amounts("limited: ")?,
        );
        let excess = requested.iter().zip(used).zip(limited).map(
            |(((name, requested), (_, used)), (_, limit))| {
                (name.to_string(), requested + used - limit)
            },
        );
        Some(Self::Quota(excess.collect()))
    }

    /// A quota belongs to one namespace, and ports and addresses to the whole cluster.
    pub(super) fn is_cluster_wide(&self) -> bool {
        matches!(self, Self::Addresses(_))
    }

    /// The position of the one among `unwanted` that should go first. It is `None` unless deleting some of them
    /// would end the shortage.
    pub(super) fn holder(&self, kind: &Endpoint, unwanted: &[Value]) -> Option<usize> {
        match self {
            Self::Addresses(needed) => unwanted
                .iter()
                .position(|it| addresses(it).iter().any(|it| needed.contains(it))),
            Self::Quota(excess) => {
                let total = |resource: &str| {
                    unwanted
                        .iter()
                        .map(|it| usage(kind, it, resource))
                        .sum::<f64>()
                };
                // The margin allows for rounding.
                let can_be_freed = excess
                    .iter()
                    .all(|(resource, excess)| total(resource) * (1.0 + 1e-9) >= *excess);
                unwanted.iter().position(|it| {
                    can_be_freed
                        && excess
                            .iter()
                            .any(|(resource, _)| usage(kind, it, resource) > 0.0)
                })
            }
        }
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
    use crate::ErrorKind;

    #[test]
    fn a_child_goes_only_if_the_unwanted_ones_hold_enough_of_the_quota() {
        let pods = Endpoint::new("", "v1", "pods", "Pod");
        let pod = |cpu: &str| json!({"spec": {"containers": [{"resources": {"requests": {"cpu": cpu}}}]}});
        let unwanted = [json!({}), pod("300m"), pod("200m")];
        for (requested, expected) in [("500m", Some(1)), ("600m", None)] {
            let message = format!(
                r#"pods "a" is forbidden: exceeded quota: q, requested: requests.cpu={requested}, used: requests.cpu=1, limited: requests.cpu=1"#
            );
            let shortage =
                Shortage::of(&Error::new(ErrorKind::Rejected, message), &json!({})).unwrap();
            assert_eq!(shortage.holder(&pods, &unwanted), expected);
        }
    }
}
