//! Reads the delay of kube's `Action`, which has no getter.

use std::{fmt::Write, time::Duration};

use kube_runtime::controller::Action;

/// The delay that is used if a later kube prints its `Action` in another way.
const FALLBACK: Duration = Duration::from_secs(30);

/// Remembers the last delay, since most reconciles return the same one.
#[derive(Default)]
pub(super) struct Delays(Option<Duration>);

impl Delays {
    /// `None` for `Action::await_change()`.
    pub(super) fn of(&mut self, action: &Action) -> Option<Duration> {
        if self.0.is_none_or(|last| *action != Action::requeue(last)) {
            self.0 = Some(delay_of(action)?);
        }
        self.0
    }
}

fn delay_of(action: &Action) -> Option<Duration> {
    if *action == Action::await_change() {
        return None;
    }
    let mut text = String::with_capacity(64);
    write!(text, "{action:?}").unwrap_or_default();
    let printed = parse(&text).filter(|delay| *action == Action::requeue(*delay));
    Some(printed.unwrap_or_else(|| {
        tracing::error!(
            ?action,
            "cannot read the delay of this action, so it is taken as {FALLBACK:?}"
        );
        FALLBACK
    }))
}

/// Parses `Action { requeue_after: Some(1.5s) }`. A `Duration` prints every digit that it has.
fn parse(text: &str) -> Option<Duration> {
    let (_, rest) = text.split_once("Some(")?;
    let (delay, _) = rest.split_once(')')?;
    let (number, unit) = delay.split_at(delay.find(char::is_alphabetic)?);
    let digits = [("ns", 0), ("µs", 3), ("ms", 6), ("s", 9)]
        .iter()
        .find(|it| it.0 == unit)?
        .1;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
    let whole = whole.parse::<u128>().ok()? * 10_u128.pow(digits);
    let fraction = fraction.parse::<u128>().ok()? * 10_u128.pow(digits)
        / 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    Some(Duration::from_nanos_u128(whole + fraction))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::internal::properties::seeded;

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn every_delay_is_read_exactly(nanos in any::<u64>(), shift in 0..64_u32) {
            for delay in [Duration::from_nanos(nanos >> shift), Duration::ZERO, Duration::MAX] {
                prop_assert_eq!(delay_of(&Action::requeue(delay)), Some(delay));
            }
            prop_assert_eq!(delay_of(&Action::await_change()), None);
        }
    }
}
