//! A small HTTP server for the probes, on a thread of its own.

use std::{
    collections::VecDeque,
    convert::Infallible,
    fmt, io,
    net::{SocketAddr, ToSocketAddrs},
    sync::{Arc, mpsc},
    time::Duration,
};

use futures::FutureExt;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::Runtime,
    sync::watch,
    task::AbortHandle,
};

use super::Probes;
use crate::{Error, Result};

/// The limit on a whole connection, which carries one request.
const TIME_LIMIT: Duration = Duration::from_secs(2);

const HEAD_LIMIT: usize = 16 << 10;

/// Beyond this many connections the oldest is closed, so that idle connections cannot lock the kubelet out.
const MAX_CONNECTIONS: usize = 128;

const SPARE_DESCRIPTORS: usize = 8;

/// Serves [`Probes`] until it is dropped.
#[derive(Debug)]
#[must_use = "the probes stop when this is dropped"]
pub struct Listener {
    address: SocketAddr,
    probes: watch::Sender<Option<Arc<Probes>>>,
}

impl Listener {
    /// Takes every file descriptor that the server needs. Connections wait until [`serve`](Self::serve) is called.
    pub(crate) fn bind(address: impl ToSocketAddrs + fmt::Debug) -> Result<Self> {
        Self::spawn(&address).map_err(|error| {
            Error::invalid(format!("cannot serve probes on {address:?}")).with_source(error)
        })
    }

    pub(crate) fn serve(&self, probes: Probes) {
        self.probes.send_replace(Some(Arc::new(probes)));
    }

    fn spawn(address: impl ToSocketAddrs) -> io::Result<Self> {
        let socket = std::net::TcpListener::bind(address)?;
        socket.set_nonblocking(true)?;
        let address = socket.local_addr()?;
        let (probes, mut given) = watch::channel(None);
        let (report, started) = mpsc::channel();
        // The runtime is made on its thread, since a runtime must not be dropped inside another runtime.
        let serve = move || match ProbeServer::new(socket) {
            Ok((runtime, server)) => {
                let _ = report.send(Ok(()));
                runtime.block_on(async {
                    // `changed` fails when the `Listener` is dropped.
                    let _ = given.changed().await;
                    let Some(probes) = given.borrow().clone() else {
                        return;
                    };
                    tokio::select! {
                        _ = given.changed() => {}
                        _ = server.run(probes) => {}
                    }
                });
            }
            Err(error) => {
                let _ = report.send(Err(error));
            }
        };
        std::thread::Builder::new()
            .name("probes".into())
            .spawn(serve)?;
        started.recv().map_err(io::Error::other)??;
        Ok(Self { address, probes })
    }

    /// The address that it is bound to, with the port that the system chose if 0 was asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

struct ProbeServer {
    socket: TcpListener,
    spares: Arc<Spares>,
    /// The oldest comes first.
    connections: VecDeque<AbortHandle>,
}

impl ProbeServer {
    fn new(socket: std::net::TcpListener) -> io::Result<(Runtime, Self)> {
        let spares = Arc::new(Spares {
            original: socket.try_clone()?,
            held: Mutex::default(),
        });
        spares.refill();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let entered = runtime.enter();
        let server = Self {
            socket: TcpListener::from_std(socket)?,
            spares,
            connections: VecDeque::new(),
        };
        drop(entered);
        Ok((runtime, server))
    }

    async fn run(mut self, probes: Arc<Probes>) -> Infallible {
        loop {
            let accepted = self.accept().await;
            self.connections.retain(|it| !it.is_finished());
            match accepted {
                Some(Ok(stream)) => self.serve(stream, probes.clone()),
                Some(Err(_)) => {
                    // Even the spare descriptors are in use.
                    tokio::time::sleep(Duration::from_millis(20)).await;
                    self.close_oldest();
                }
                None => {}
            }
            // Serve the requests that have arrived, before a flood of new connections can get theirs closed.
            tokio::task::yield_now().await;
        }
    }

    async fn accept(&self) -> Option<io::Result<TcpStream>> {
        if let Ok((stream, _)) = self.socket.accept().await {
            return Some(Ok(stream));
        }
        // The process is most likely out of descriptors. A spare descriptor is released only for the moment that it
        // takes to accept, or another thread would take it.
        self.spares.held.lock().pop();
        let accepted = self.socket.accept().now_or_never();
        self.spares.refill();
        accepted.map(|accepted| accepted.map(|(stream, _)| stream))
    }

    fn serve(&mut self, stream: TcpStream, probes: Arc<Probes>) {
        if self.connections.len() == MAX_CONNECTIONS {
            self.close_oldest();
        }
        let respond =
            move |request| std::future::ready(Ok::<_, Infallible>(probes.respond(&request)));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(HEAD_LIMIT)
            .serve_connection(TokioIo::new(stream), service_fn(respond));
        let spares = self.spares.clone();
        let task = tokio::spawn(async move {
            let _ = tokio::time::timeout(TIME_LIMIT, connection).await;
            spares.refill();
        });
        self.connections.push_back(task.abort_handle());
    }

    fn close_oldest(&mut self) {
        if let Some(connection) = self.connections.pop_front() {
            connection.abort();
        }
    }
}

/// File descriptors that are held back, so that probes are answered when watches have taken the rest.
struct Spares {
    original: std::net::TcpListener,
    held: Mutex<Vec<std::net::TcpListener>>,
}

impl Spares {
    fn refill(&self) {
        let mut held = self.held.lock();
        while held.len() < SPARE_DESCRIPTORS
            && let Ok(spare) = self.original.try_clone()
        {
            held.push(spare);
        }
    }
}
