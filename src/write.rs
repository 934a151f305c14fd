//! Safe writes for your own code: read the object, check your reasons against the API server, and write only if the
//! object has not changed.
//!
//! ```no_run
//! use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};
//! use kube::runtime::reflector::ObjectRef;
//! use kube_steady::{Cache, write::Writer};
//!
//! # async fn run(client: kube::Client, pods: Cache<Pod>) -> kube_steady::Result<()> {
//! let leases = Writer::<Lease>::new(client);
//! let Some(lease) = leases.observe(&ObjectRef::new("web-0").within("shop")).await? else {
//!     return Ok(());
//! };
//! let holder = ObjectRef::new("web-0").within("shop");
//! let holder_is_gone = async |_: &Lease| Ok(pods.get_live(&holder).await?.is_none());
//! leases.delete_if(lease, holder_is_gone).await?.into_result()?;
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Create, change or delete an object | [`Writer`] |
//! | Set conditions, and publish their transitions as Events | [`StatusWriter`] |
//! | Publish Events of your own | [`Events`] |
//! | Clean up before an object goes | [`Finalizer`] |
//!
//! Everything here works from a stock `Controller` as well as from the [`Driver`](crate::Driver).

mod barrier;
pub(crate) mod events;
mod finalizer;
pub(crate) mod managers;
mod observed;
mod outcome;
mod overlay;
pub(crate) mod recreate;
pub(crate) mod room;
mod settings;
mod status;
pub(crate) mod step;
mod writer;

pub use self::{
    barrier::Barrier,
    events::Events,
    finalizer::{Cleanup, Finalizer},
    observed::Observed,
    outcome::Outcome,
    status::{StatusUpdate, StatusWriter},
    writer::Writer,
};
