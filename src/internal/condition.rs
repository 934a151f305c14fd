//! The standard status `Condition`, for reports and errors.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

/// The API server's limit on a condition's message.
pub(crate) const MAX_MESSAGE: usize = 32_768;

pub(crate) fn condition(
    type_: &str,
    status: &str,
    snake_reason: &str,
    message: &str,
    generation: Option<i64>,
    current: &[Condition],
) -> Condition {
    let unchanged = current
        .iter()
        .find(|it| it.type_ == type_ && it.status == status);
    // The server stores whole seconds. Without rounding, a new condition would never equal the
    // stored condition.
    let now = || Time(Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default());
    Condition {
        type_: type_.to_owned(),
        status: status.to_owned(),
        reason: snake_reason.split('_').map(capitalized).collect(),
        message: message[..message.floor_char_boundary(MAX_MESSAGE)].to_owned(),
        observed_generation: generation,
        last_transition_time: unchanged.map_or_else(now, |it| it.last_transition_time.clone()),
    }
}

fn capitalized(word: &str) -> String {
    let mut word = word.to_owned();
    if let Some(first) = word.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    word
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Error, ErrorKind, Report};

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let error = Error::new(ErrorKind::NotServed, "é".repeat(MAX_MESSAGE));
        let mut old = error.condition("Ready", Some(3), &[]);
        assert_eq!(
            (&*old.status, &*old.reason, old.observed_generation),
            ("False", "NotServed", Some(3))
        );
        assert_eq!(old.message.len(), MAX_MESSAGE);

        old.last_transition_time = Time(Timestamp::UNIX_EPOCH);
        let current = [old];
        assert_eq!(error.condition("Ready", Some(3), &current), current[0]);
        assert_ne!(
            error
                .condition("Other", Some(3), &current)
                .last_transition_time
                .0,
            Timestamp::UNIX_EPOCH
        );
        let healed = Report::default().condition("Ready", Some(3), &current);
        assert_eq!((&*healed.status, &*healed.reason), ("True", "Reconciled"));
        assert_ne!(healed.last_transition_time.0, Timestamp::UNIX_EPOCH);
    }
}
