//! Loopback helpers: a plain HTTP client, a stand-in server, and TCP proxies.

use std::{
    convert::Infallible,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use futures::FutureExt;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo},
};
use tokio::{
    io::copy_bidirectional_with_sizes,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::{JoinHandle, JoinSet},
};

#[derive(Clone)]
pub struct Http(Client<HttpConnector, Full<Bytes>>);

impl Default for Http {
    fn default() -> Self {
        Self::new()
    }
}

impl Http {
    pub fn new() -> Self {
        Self(Client::builder(TokioExecutor::new()).build_http())
    }

    /// `None` if there was no answer.
    pub async fn send(&self, request: Request<String>) -> Option<Response<String>> {
        let (head, body) = self
            .0
            .request(request.map(Full::from))
            .await
            .ok()?
            .into_parts();
        Some(Response::from_parts(
            head,
            String::from_utf8(body.collect().await.ok()?.to_bytes().into()).unwrap(),
        ))
    }

    pub async fn get(&self, url: &str) -> Option<(u16, String)> {
        self.send(Request::get(url).body(String::new()).unwrap())
            .await
            .map(|it| (it.status().as_u16(), it.into_body()))
    }
}

/// Serves until it is dropped.
pub struct Server {
    pub address: SocketAddr,
    task: JoinHandle<()>,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub(crate) async fn accept<F: Future<Output = ()> + Send + 'static>(
    on: &str,
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> Server {
    let listener = TcpListener::bind(on).await.unwrap();
    let address = listener.local_addr().unwrap();
    let task = tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            connections.spawn(serve(stream));
        }
    });
    Server { address, task }
}

/// An HTTP server that answers with a status code and a body.
pub async fn stand_in<F>(answer: impl Fn(Request<String>) -> F + Send + Sync + 'static) -> Server
where
    F: Future<Output = (u16, String)> + Send + 'static,
{
    serve(move |request| answer(request).map(|(code, text)| (code, Some(text.into())))).await
}

pub async fn file_server(root: PathBuf) -> Server {
    let read = move |path: &str| {
        std::fs::read(root.join(&path[1..]))
            .map_or((404, Some(Bytes::new())), |it| (200, Some(it.into())))
    };
    serve(move |request| std::future::ready(read(request.uri().path()))).await
}

/// As `stand_in`, where a body of `None` never arrives, as on a quiet watch.
pub async fn serve<F>(answer: impl Fn(Request<String>) -> F + Send + Sync + 'static) -> Server
where
    F: Future<Output = (u16, Option<Bytes>)> + Send + 'static,
{
    let answer = Arc::new(answer);
    accept("127.0.0.1:0", move |stream| {
        let answer = answer.clone();
        let service = hyper::service::service_fn(move |request: Request<hyper::body::Incoming>| {
            let answer = answer.clone();
            async move {
                let (head, body) = request.into_parts();
                let body =
                    String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
                let (code, bytes) = answer(Request::from_parts(head, body)).await;
                let silence = || StreamBody::new(futures::stream::pending()).boxed();
                let body = bytes.map_or_else(silence, |bytes| Full::new(bytes).boxed());
                Ok::<_, Infallible>(Response::builder().status(code).body(body).unwrap())
            }
        });
        async move {
            drop(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service)
                    .await,
            )
        }
    })
    .await
}

pub struct Proxy {
    pub server: Server,
    silent: watch::Sender<bool>,
    /// Each open connection holds a clone.
    open: Arc<()>,
}

impl Proxy {
    pub async fn to(target: String) -> Self {
        let (silent, open) = (watch::Sender::new(false), Arc::new(()));
        let (silence, counter) = (silent.subscribe(), Arc::downgrade(&open));
        let server = accept("127.0.0.1:0", move |mut near| {
            let (target, mut silence, counted) =
                (target.clone(), silence.clone(), counter.upgrade());
            async move {
                let (_counted, Ok(mut far)) = (counted, TcpStream::connect(target).await) else {
                    return;
                };
                far.set_nodelay(true).unwrap();
                tokio::select! {
                    biased;
                    _ = silence.wait_for(|silent| *silent) => {}
                    _ = tokio::io::copy_bidirectional(&mut near, &mut far) => return,
                }
                drop(tokio::io::copy(&mut near, &mut tokio::io::sink()).await);
            }
        });
        Self {
            server: server.await,
            silent,
            open,
        }
    }

    /// While it is silent, every connection becomes a black hole, and stays one.
    pub fn set_silent(&self, silent: bool) {
        self.silent.send_replace(silent);
    }

    pub fn connections(&self) -> usize {
        Arc::strong_count(&self.open) - 1
    }

    /// A proxy to the API server of a kubeconfig, and a kubeconfig that goes through it.
    pub async fn for_kubeconfig(path: &Path) -> (Self, PathBuf) {
        let proxy = Self::to(server_of(path)).await;
        let path = redirected(path, proxy.server.address);
        (proxy, path)
    }
}

/// A proxy to the API server of a kubeconfig, and a kubeconfig that goes through it. The proxy
/// takes all that the server sends, and keeps it for as long as the client does not read.
pub async fn spool(kubeconfig: &Path) -> (Server, PathBuf) {
    const CHUNK: usize = 256 << 10;
    let target = server_of(kubeconfig);
    let server = accept("127.0.0.1:0", move |mut near| {
        let target = target.clone();
        async move {
            let mut far = TcpStream::connect(target).await.unwrap();
            far.set_nodelay(true).unwrap();
            let (mut inlet, mut outlet) = tokio::io::duplex(usize::MAX);
            let _ = tokio::join!(
                copy_bidirectional_with_sizes(&mut far, &mut inlet, CHUNK, CHUNK),
                copy_bidirectional_with_sizes(&mut outlet, &mut near, CHUNK, CHUNK),
            );
        }
    })
    .await;
    let path = redirected(kubeconfig, server.address);
    (server, path)
}

const SERVER: &str = "/clusters/0/cluster/server";

fn read_json(path: &Path) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// The host and port of a kubeconfig's API server.
fn server_of(kubeconfig: &Path) -> String {
    let config = read_json(kubeconfig);
    let url = config.pointer(SERVER).unwrap().as_str().unwrap();
    url.trim_start_matches("https://").into()
}

/// Writes a copy of a kubeconfig that names another address.
fn redirected(kubeconfig: &Path, address: SocketAddr) -> PathBuf {
    let mut config = read_json(kubeconfig);
    *config.pointer_mut(SERVER).unwrap() = format!("https://{address}").into();
    let path = kubeconfig.with_file_name(super::unique("proxied"));
    std::fs::write(&path, config.to_string()).unwrap();
    path
}

pub fn client_from(kubeconfig: &Path) -> kube::Client {
    kube::config::Kubeconfig::read_from(kubeconfig)
        .unwrap()
        .try_into()
        .unwrap()
}
