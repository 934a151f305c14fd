//! The kinds of fault that the explorer injects.

use std::str::FromStr;

use crate::Error;

/// What the [`Explorer`](super::Explorer) does to a run. By default it tries all that apply.
///
/// [`Steps`](super::Steps) have no rival, so `StaleCache` and `Rival` do not apply to them. Their
/// crashes and lost replies strike only writes, because the cluster cannot tell a crash before a read
/// from one after the previous write.
///
/// No disruption strikes an Event, the operator's Lease, or a review of its own permissions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Disruption {
    /// As [`Rival`](Self::Rival), and until recovery no watch delivers anything. If the request is
    /// a watch, only the watches of its resource lag, so that the operator's caches disagree.
    StaleCache,
    /// The rival makes its change just before the request is sent.
    Rival,
    /// The operator dies just before it sends the request, and is started again.
    Crash,
    /// The request gets a 403, as does every later one of its verb and resource until recovery.
    Forbidden,
    /// The request is answered with a 500.
    ServerError,
    /// The request is served, and its answer is lost.
    LostReply,
    /// The request is never answered. With [`Steps`](super::Steps), whose operator may set no
    /// deadlines, its connection breaks after the [`quiet`](super::Explorer::quiet) period.
    Hang,
    /// A write is served, and the operator dies before it hears the answer.
    CrashAfter,
    /// The watches of one resource stop, while the others run and the steps go on. Then they catch
    /// up one event at a time, so that the operator sees each state that is out of date.
    ///
    /// For a [`Scenario`](super::Scenario), its start is step 1 and the rival's change is step 2.
    Lag,
    /// The watches of one resource stop for two steps. Then they deliver only each object's last
    /// event, so that the operator never sees the state in between.
    Coalesce,
    /// Someone changes one field of an object that the operator created, such as an image or a value
    /// in a ConfigMap. The operator must change it back. Secrets, claims, pods and Jobs are left
    /// alone, because operators commonly write those only once.
    Edit,
}

impl Disruption {
    pub(super) const ALL: [Self; 11] = [
        Self::StaleCache,
        Self::Rival,
        Self::Lag,
        Self::Coalesce,
        Self::Crash,
        Self::CrashAfter,
        Self::LostReply,
        Self::ServerError,
        Self::Forbidden,
        Self::Hang,
        Self::Edit,
    ];

    pub(super) fn strikes_a_watch(self) -> bool {
        matches!(self, Self::Lag | Self::Coalesce)
    }

    pub(super) fn needs_a_rival(self) -> bool {
        matches!(self, Self::Rival | Self::StaleCache)
    }

    /// Whether a rival or a later step changes the cluster while it lasts.
    pub(super) fn spans_a_change(self) -> bool {
        self.needs_a_rival() || self.strikes_a_watch()
    }

    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Rival => "a rival's change just before it",
            Self::StaleCache => "a rival's change just before it, while watches lag",
            Self::Crash => "a crash just before it",
            Self::Forbidden => "403 Forbidden",
            Self::ServerError => "500 Internal Server Error",
            Self::LostReply => "its reply is lost",
            Self::Hang => "it hangs",
            Self::CrashAfter => "a crash just after it is served",
            Self::Lag => "its events are held back, and then come one at a time",
            Self::Coalesce => "its events are held back, and then only each object's last comes",
            Self::Edit => "someone else changes one of its fields",
        }
    }
}

/// Reads the name of a variant, in any case.
impl FromStr for Disruption {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let names = Self::ALL.map(|it| format!("{it:?}"));
        match names.iter().position(|it| it.eq_ignore_ascii_case(name)) {
            Some(index) => Ok(Self::ALL[index]),
            None => Err(Error::invalid(format!(
                "{name:?} is not a disruption; use one of {}",
                names.join(", ")
            ))),
        }
    }
}
