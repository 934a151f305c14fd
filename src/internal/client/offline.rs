//! A client with no server.

use kube_client::{Client, client::Body};

/// A client that reaches no server, for printing a [`Manifest`](crate::Manifest) with no cluster:
/// build your caches and reconcilers on it, and ask them for their `required_access()`.
///
/// ```
/// use k8s_openapi::api::core::v1::Secret;
/// use kube_steady::{Cache, Manifest, offline_client};
///
/// # #[tokio::main] async fn main() {
/// let secrets = Cache::<Secret>::builder(offline_client()).namespaces(["shop"]).start();
/// print!("{}", Manifest::for_service_account("ops", "operator", secrets.required_access()));
/// # }
/// ```
///
/// # Panics
///
/// Outside a tokio runtime, as making any kube client does.
pub fn offline_client() -> Client {
    let never =
        |_| std::future::pending::<Result<http::Response<Body>, std::convert::Infallible>>();
    Client::new(tower::service_fn(never), "default")
}
