//! A small HTTP server for the probes, on a thread of its own.

use std::{
    collections::VecDeque,
    convert::Infallible,
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, sync::oneshot, task::AbortHandle};

use super::Probes;
use crate::{Error, Result};

/// For a whole connection, which carries one request.
const TIME_LIMIT: Duration = Duration::from_secs(2);

const HEAD_LIMIT: usize = 16 << 10;

/// Past this the oldest connection is closed, so that idle ones cannot keep the kubelet out.
const MAX_CONNECTIONS: usize = 128;

/// Serves [`Probes`] until it is dropped.
#[derive(Debug)]
#[must_use = "the probes stop when this is dropped"]
pub struct Listener {
    address: SocketAddr,
    _stop: oneshot::Sender<()>,
}

impl Listener {
    pub(super) fn start(probes: Probes, address: impl ToSocketAddrs + fmt::Debug) -> Result<Self> {
        let failed = |error: std::io::Error| {
            Error::invalid(format!("cannot serve probes on {address:?}")).with_source(error)
        };
        let socket = std::net::TcpListener::bind(&address).map_err(failed)?;
        let bound = socket
            .set_nonblocking(true)
            .and_then(|()| socket.local_addr())
            .map_err(failed)?;
        let (stop, stopped) = oneshot::channel();
        let (started, outcome) = std::sync::mpsc::channel();
        // The runtime is made on its thread, since one must not be dropped inside another.
        let thread = move || {
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Err(error) => drop(started.send(Err(error))),
            Ok(runtime) => runtime.block_on(async {
                match TcpListener::from_std(socket) {
                    Err(error) => drop(started.send(Err(error))),
                    Ok(socket) => {
                        drop(started.send(Ok(())));
                        tokio::select! { _ = stopped => {}, never = accept(socket, Arc::new(probes)) => match never {} }
                    }
                }
            }),
        }
        };
        std::thread::Builder::new()
            .name("probes".into())
            .spawn(thread)
            .map_err(failed)?;
        outcome
            .recv()
            .unwrap_or_else(|error| Err(std::io::Error::other(error)))
            .map_err(failed)?;
        Ok(Self {
            address: bound,
            _stop: stop,
        })
    }

    /// The address that it is bound to, with the port that the system chose if 0 was asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

async fn accept(socket: TcpListener, probes: Arc<Probes>) -> Infallible {
    let mut open: VecDeque<AbortHandle> = VecDeque::new();
    loop {
        let accepted = socket.accept().await;
        open.retain(|connection| !connection.is_finished());
        if accepted.is_err() || open.len() == MAX_CONNECTIONS {
            open.pop_front().iter().for_each(AbortHandle::abort);
        }
        let Ok((stream, _)) = accepted else {
            // Most likely out of file descriptors.
            tokio::time::sleep(Duration::from_millis(20)).await;
            continue;
        };
        let probes = probes.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(probes.respond(&request)))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(HEAD_LIMIT)
            .serve_connection(TokioIo::new(stream), service);
        open.push_back(tokio::spawn(tokio::time::timeout(TIME_LIMIT, connection)).abort_handle());
        // Serve what has arrived before a flood of new connections can push it out.
        tokio::task::yield_now().await;
    }
}
