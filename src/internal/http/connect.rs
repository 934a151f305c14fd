//! Connections to a server: TCP, TLS or a Unix socket.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{
        Client, Error as HttpError, ResponseFuture,
        connect::{Connect, HttpConnector},
    },
    rt::{TokioExecutor, TokioTimer},
};

use super::{address::Address, tls::Tls};
use crate::Result;

/// A pooled HTTP client. The closure hides its transport, which is part of a `Client`'s type.
pub(super) struct ConnectionPool(Box<dyn Fn(Request<Full<Bytes>>) -> ResponseFuture + Send + Sync>);

impl ConnectionPool {
    fn over(connector: impl Connect + Clone + Send + Sync + 'static) -> Self {
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(Duration::from_secs(30))
            .build(connector);
        Self(Box::new(move |request| client.request(request)))
    }

    pub(super) async fn request(
        &self,
        request: Request<Full<Bytes>>,
    ) -> Result<Response<Incoming>, HttpError> {
        (self.0)(request).await
    }
}

pub(super) fn pool(address: &Address, tls: &Tls) -> Result<ConnectionPool> {
    if let Some(path) = &address.socket {
        return unix(path.clone());
    }
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    if address.base.starts_with("http://") {
        return Ok(ConnectionPool::over(tcp));
    }
    // The TCP connector refuses an `https://` URL by default, and here TLS is added on top of it.
    tcp.enforce_http(false);
    let mut builder = HttpsConnectorBuilder::new()
        .with_tls_config(tls.config()?)
        .https_only();
    if let Some(name) = tls.server_name()? {
        builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    Ok(ConnectionPool::over(
        builder.enable_http1().wrap_connector(tcp),
    ))
}

#[cfg(unix)]
fn unix(path: std::path::PathBuf) -> Result<ConnectionPool> {
    use futures::{FutureExt, TryFutureExt};
    use hyper_util::rt::TokioIo;

    let connector = tower::service_fn(move |_: http::Uri| {
        tokio::net::UnixStream::connect(path.clone())
            .map_ok(TokioIo::new)
            .boxed()
    });
    Ok(ConnectionPool::over(connector))
}

#[cfg(not(unix))]
fn unix(_path: std::path::PathBuf) -> Result<ConnectionPool> {
    Err(crate::Error::invalid(
        "invalid address: this system has no Unix sockets",
    ))
}
