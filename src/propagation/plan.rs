//! Decides from live reads which source, if any, gets one name in one namespace. This module sends
//! no request.

use super::Verdict;

/// What live reads say about one source that may need a copy under the name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct SourceClaim {
    /// The source's namespace.
    pub origin: String,
    /// `None` if the source is gone.
    pub rank: Option<i64>,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CopyDecision<'a> {
    /// The name should hold a copy from this origin.
    Copy(&'a str),
    /// No source wants the name.
    NoCopy,
    /// Nothing changes, because the outcome depends on this origin and the rule cannot tell whether
    /// its source belongs.
    Freeze(&'a str),
}

/// `incumbent` is the origin of the copy that is there now.
pub(super) fn decide<'a>(claims: &'a [SourceClaim], incumbent: Option<&str>) -> CopyDecision<'a> {
    // If the rule cannot tell for the existing copy's own source, the copy stays as it is, even if
    // another source outranks that source.
    let own_claim = claims
        .iter()
        .find(|claim| Some(&*claim.origin) == incumbent);
    if let Some(claim) = own_claim
        && claim.verdict == Verdict::CannotTell
    {
        return CopyDecision::Freeze(&claim.origin);
    }
    let best = claims
        .iter()
        .filter(|claim| claim.verdict != Verdict::DoesNotBelong)
        .min_by_key(|claim| (claim.rank, &claim.origin));
    match best {
        Some(claim) if claim.verdict == Verdict::Belongs => CopyDecision::Copy(&claim.origin),
        Some(claim) => CopyDecision::Freeze(&claim.origin),
        None => CopyDecision::NoCopy,
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    fn claim(origin: &str, rank: i64, verdict: Verdict) -> SourceClaim {
        SourceClaim {
            origin: origin.into(),
            rank: Some(rank),
            verdict,
        }
    }

    #[test]
    fn the_lowest_rank_wins_and_then_the_first_namespace_whoever_is_there() {
        let claims = [
            claim("c", 1, Belongs),
            claim("b", 1, Belongs),
            claim("a", 2, Belongs),
            claim("d", 0, DoesNotBelong),
        ];
        for incumbent in [None, Some("a"), Some("c"), Some("d")] {
            assert_eq!(decide(&claims, incumbent), CopyDecision::Copy("b"));
        }
    }

    #[test]
    fn only_a_clear_no_from_all_leaves_no_copy() {
        assert_eq!(
            decide(&[claim("a", 0, DoesNotBelong)], Some("a")),
            CopyDecision::NoCopy
        );
        assert_eq!(
            decide(
                &[claim("a", 0, DoesNotBelong), claim("b", 1, CannotTell)],
                Some("a")
            ),
            CopyDecision::Freeze("b")
        );
    }

    #[test]
    fn doubt_freezes_the_incumbent_and_whatever_it_might_outrank() {
        let claims = [
            claim("a", 0, Belongs),
            claim("b", 1, CannotTell),
            claim("c", 2, Belongs),
        ];
        assert_eq!(decide(&claims, None), CopyDecision::Copy("a"));
        assert_eq!(decide(&claims, Some("c")), CopyDecision::Copy("a"));
        assert_eq!(decide(&claims, Some("b")), CopyDecision::Freeze("b"));
        assert_eq!(decide(&claims[1..], Some("c")), CopyDecision::Freeze("b"));
    }
}
