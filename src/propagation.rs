//! Copies objects into other namespaces. A restart does not touch the copies that are up to date.
//!
//! An object that is copied is a *source*, and its namespace is the copy's *origin*. A [`Rule`]
//! says which namespaces each source belongs in, and a [`Propagator`] keeps the copies there.
//!
//! ```no_run
//! use std::time::Duration;
//! use futures::StreamExt;
//! use k8s_openapi::api::core::v1::Secret;
//! use kube::ResourceExt;
//! use kube_steady::{Cache, Result, async_trait, propagation::{Propagator, Rule, Verdict}};
//!
//! /// A Secret in `ops` lists the namespaces that it belongs in.
//! struct Annotated;
//!
//! #[async_trait]
//! impl Rule<Secret> for Annotated {
//!     fn targets(&self, source: &Secret) -> Result<Vec<String>> {
//!         let is_in_ops = source.namespace().as_deref() == Some("ops");
//!         match source.annotations().get("example.com/copy-to") {
//!             Some(list) if is_in_ops => Ok(list.split(',').map(String::from).collect()),
//!             _ => Ok(Vec::new()),
//!         }
//!     }
//!
//!     // The source was read live, and this rule depends on nothing else.
//!     async fn belongs(&self, source: &Secret, namespace: &str) -> Result<Verdict> {
//!         Ok(self.expects(source, namespace)?.into())
//!     }
//! }
//!
//! # async fn run(client: kube::Client) {
//! let propagator = Propagator::new(Cache::<Secret>::builder(client), "my-operator", Annotated);
//! let mut changes = propagator.cache().changes();
//! // A sweep also tries again whatever has failed since the last one.
//! let mut sweeps = tokio::time::interval(Duration::from_secs(60));
//! loop {
//!     let result = tokio::select! {
//!         Some(change) = changes.next() => propagator.reconcile_change(&change).await,
//!         _ = sweeps.tick() => propagator.sweep().await,
//!     };
//!     if let Err(error) = result {
//!         eprintln!("{error}");
//!     }
//! }
//! # }
//! ```

pub(crate) mod annotation;
mod desired;
mod plan;
mod propagator;

use async_trait::async_trait;

pub use self::propagator::Propagator;
use crate::{Access, Result, internal::forward::for_pointers};

/// Whether a source belongs in a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The source belongs there: a copy is made, or brought up to date.
    Belongs,
    /// The source does not belong there: its copy is deleted.
    DoesNotBelong,
    /// The rule cannot tell: nothing is made, changed or deleted.
    CannotTell,
}

impl From<bool> for Verdict {
    fn from(belongs: bool) -> Self {
        if belongs {
            Self::Belongs
        } else {
            Self::DoesNotBelong
        }
    }
}

/// Says which namespaces a source belongs in. Only `targets` and `belongs` are required.
///
/// # Contract
///
/// - The synchronous methods answer from caches, and do not wait. They only select the copies to
///   check: a stale or empty answer costs requests or delays a copy, but never deletes a copy.
/// - The async methods decide what is written. Whatever they depend on beside the source, they read
///   *live*, from the API server. If the rule is unsure, it returns [`Verdict::CannotTell`] or an
///   `Err`. Both keep the copy.
/// - The rule is never asked about a copy as if it were a source.
/// - Every future must end. Give your requests a deadline, because the pass sets none. A future may
///   be dropped at any await.
#[async_trait]
pub trait Rule<K: Sync>: Send + Sync {
    /// The namespaces that `source` probably belongs in. The source's own namespace is ignored.
    ///
    /// An invalid namespace name makes the pass [`Invalid`](crate::ErrorKind::Invalid). The other
    /// targets still get their copies. No copy of this source is deleted for being missing from the
    /// list, since the invalid name may be a misspelling of the copy's namespace.
    fn targets(&self, source: &K) -> Result<Vec<String>>;

    /// Whether `source`, which has just been read live, belongs in `namespace`. This is asked
    /// before every write.
    async fn belongs(&self, source: &K, namespace: &str) -> Result<Verdict>;

    /// Whether the copies in `namespace` must stay although their source in `origin` is gone, as
    /// when a whole subtree is frozen. By default such a copy is deleted.
    async fn is_frozen(&self, _origin: &str, _namespace: &str) -> Result<bool> {
        Ok(false)
    }

    /// Chooses among sources of the same name that all belong in `namespace`. The lowest rank wins.
    /// Among equal ranks, the source whose namespace sorts first wins.
    fn rank(&self, _source: &K, _namespace: &str) -> i64 {
        0
    }

    /// Whether `namespace` is among the [`targets`](Self::targets). Override it where that list is
    /// long.
    fn expects(&self, source: &K, namespace: &str) -> Result<bool> {
        let targets = self.targets(source)?;
        Ok(targets.iter().any(|target| target == namespace))
    }

    /// The only namespaces whose sources can belong in `namespace`. With the default, `None`, a
    /// pass over one namespace calls [`expects`](Self::expects) for every source.
    fn origins(&self, _namespace: &str) -> Result<Option<Vec<String>>> {
        Ok(None)
    }

    /// The Kubernetes permissions that the rule needs.
    fn required_access(&self) -> Vec<Access> {
        Vec::new()
    }
}

for_pointers!(Rule<K> {
    fn targets(&self, source: &K) -> Result<Vec<String>> {
        (**self).targets(source)
    }

    async fn belongs(&self, source: &K, namespace: &str) -> Result<Verdict> {
        (**self).belongs(source, namespace).await
    }

    async fn is_frozen(&self, origin: &str, namespace: &str) -> Result<bool> {
        (**self).is_frozen(origin, namespace).await
    }

    fn rank(&self, source: &K, namespace: &str) -> i64 {
        (**self).rank(source, namespace)
    }

    fn expects(&self, source: &K, namespace: &str) -> Result<bool> {
        (**self).expects(source, namespace)
    }

    fn origins(&self, namespace: &str) -> Result<Option<Vec<String>>> {
        (**self).origins(namespace)
    }

    fn required_access(&self) -> Vec<Access> {
        (**self).required_access()
    }
});
