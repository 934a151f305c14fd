//! Serves the API server to a program, on loopback, through the explorer's faults.
//!
//! The proxy has a certificate and a token of its own, so only the holder of its kubeconfig can use
//! it. It lives as long as one start of the program.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use kube_client::{Client, client::Body};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;
use tower::BoxError;

use crate::{
    Error, Result,
    internal::json::MAX_OBJECT,
    testing::{
        Sandbox,
        control_plane::{write, write_kubeconfig},
        failed_to, random_name,
    },
};

pub(super) struct Proxy {
    listener: TcpListener,
    tls: TlsAcceptor,
    upstream: Upstream,
    kubeconfig: PathBuf,
}

#[derive(Clone)]
struct Upstream {
    client: Client,
    /// The `Authorization` header that a request must have.
    authorization: String,
}

impl Proxy {
    /// Listens on a free port, and writes a kubeconfig into `sandbox`. Requests go on to `client`.
    pub(super) async fn bind(sandbox: &Sandbox, client: Client) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")
            .await
            .map_err(failed_to("listen on loopback"))?;
        let port = listener
            .local_addr()
            .map_err(failed_to("listen on loopback"))?
            .port();
        let (tls, certificate) = self_signed().map_err(failed_to("make a certificate"))?;
        let authority = sandbox.path().join("proxy.crt");
        write(&authority, &certificate)?;
        let token = [random_name("token"), random_name("")].concat();
        let kubeconfig = sandbox.path().join("kubeconfig");
        write_kubeconfig(
            &kubeconfig,
            port,
            &authority,
            &token,
            Some(client.default_namespace()),
        )?;
        let upstream = Upstream {
            client,
            authorization: format!("Bearer {token}"),
        };
        Ok(Self {
            listener,
            tls,
            upstream,
            kubeconfig,
        })
    }

    pub(super) fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Serves until the future is dropped, which closes every connection.
    pub(super) async fn serve(&self) -> Error {
        let mut connections = JoinSet::new();
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => connections.spawn(serve_connection(
                    stream,
                    self.tls.clone(),
                    self.upstream.clone(),
                )),
                Err(error) => return failed_to("accept a connection")(error),
            };
            while connections.try_join_next().is_some() {}
        }
    }
}

/// The server's side of TLS, and its certificate as PEM.
fn self_signed() -> Result<(TlsAcceptor, String), BoxError> {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    #[allow(
        deprecated,
        reason = "the key is thrown away, and the traffic stays on loopback"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], key.into())?;
    Ok((TlsAcceptor::from(Arc::new(config)), made.cert.pem()))
}

/// An error closes the connection, which is how the program learns of a lost reply.
async fn serve_connection(
    stream: TcpStream,
    tls: TlsAcceptor,
    upstream: Upstream,
) -> Result<(), BoxError> {
    stream.set_nodelay(true)?;
    let stream = TokioIo::new(tls.accept(stream).await?);
    let service = service_fn(move |request| upstream.clone().forward(request));
    Ok(http1::Builder::new()
        .serve_connection(stream, service)
        .await?)
}

impl Upstream {
    async fn forward(self, request: Request<Incoming>) -> Result<Response<Body>, BoxError> {
        let (mut head, body) = request.into_parts();
        if head
            .headers
            .remove(header::AUTHORIZATION)
            .is_none_or(|it| it != self.authorization)
        {
            return Ok(Response::builder()
                .status(StatusCode::UNAUTHORIZED)
                .body(Body::empty())?);
        }
        for name in [
            header::HOST,
            header::CONNECTION,
            header::TRANSFER_ENCODING,
            header::ACCEPT_ENCODING,
        ] {
            head.headers.remove(name);
        }
        if head.uri.path().starts_with("/api") {
            ask_for_json(&mut head.headers)?;
        }
        let body = Limited::new(body, MAX_OBJECT).collect().await?.to_bytes();
        let mut response = self
            .client
            .send(Request::from_parts(head, body.into()))
            .await?;
        response.headers_mut().remove(header::TRANSFER_ENCODING);
        Ok(response)
    }
}

/// The explorer reads answers and events as JSON. client-go asks for Protobuf or CBOR, but decodes
/// whatever the answer says that it is.
fn ask_for_json(headers: &mut HeaderMap) -> Result<(), BoxError> {
    if let Some(accept) = headers.get_mut(header::ACCEPT) {
        let json = accept
            .to_str()?
            .replace("application/vnd.kubernetes.protobuf", "application/json")
            .replace("application/cbor", "application/json");
        *accept = HeaderValue::try_from(json)?;
    }
    Ok(())
}
