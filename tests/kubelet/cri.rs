//! A container runtime that runs nothing. It only remembers sandboxes and containers, which is
//! enough for a kubelet to set up real volumes and report pods Ready.

use std::{collections::BTreeMap, convert::Infallible, path::Path, sync::Arc, time::SystemTime};

use bytes::Bytes;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

/// A protobuf message. Fields go by their numbers in the CRI's `api.proto`.
#[derive(Clone, Default)]
struct Message(Vec<u8>);

impl Message {
    fn all(&self, number: u32) -> Vec<Self> {
        let (mut rest, mut found) = (&self.0[..], Vec::new());
        while let Ok((field, wire)) = decode_key(&mut rest) {
            let value = decode_varint(&mut rest).unwrap();
            if wire == WireType::LengthDelimited {
                let bytes = rest.split_off(..value as usize).unwrap();
                found.extend((field == number).then(|| Self(bytes.into())));
            }
        }
        found
    }

    fn one(&self, number: u32) -> Self {
        self.all(number).pop().unwrap_or_default()
    }

    fn with(mut self, number: u32, bytes: impl AsRef<[u8]>) -> Self {
        encode_key(number, WireType::LengthDelimited, &mut self.0);
        encode_varint(bytes.as_ref().len() as u64, &mut self.0);
        self.0.extend(bytes.as_ref());
        self
    }

    fn with_all(self, number: u32, messages: impl IntoIterator<Item = Self>) -> Self {
        messages
            .into_iter()
            .fold(self, |all, it| all.with(number, it))
    }

    fn with_number(mut self, number: u32, value: u64) -> Self {
        encode_key(number, WireType::Varint, &mut self.0);
        encode_varint(value, &mut self.0);
        self
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn new() -> Message {
    Message::default()
}

/// A sandbox, or a container in one.
struct Thing {
    sandbox: Option<Message>,
    config: Message,
    created: u64,
    stopped: bool,
}

impl Thing {
    fn labels(&self) -> Vec<Message> {
        self.config.all(if self.sandbox.is_some() { 9 } else { 6 })
    }

    /// `PodSandbox` and `PodSandboxStatus` begin alike.
    fn as_sandbox(&self, id: &[u8], labels: u32) -> Message {
        let head = new()
            .with(1, id)
            .with(2, self.config.one(1))
            .with_number(3, self.stopped.into())
            .with_number(4, self.created);
        head.with_all(labels, self.labels())
            .with_all(labels + 1, self.config.all(7))
    }

    fn container_state(&self) -> u64 {
        1 + u64::from(self.stopped)
    }
}

fn answer(
    things: &mut BTreeMap<Vec<u8>, Thing>,
    method: &str,
    request: &Message,
) -> Option<Message> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let first = request.one(1);
    let selected = |thing: &Thing, selector: u32| {
        first
            .all(selector)
            .iter()
            .all(|wanted| thing.labels().iter().any(|it| it.0 == wanted.0))
    };
    Some(match method {
        "Version" => new()
            .with(1, "0.1.0")
            .with(2, "stand-in")
            .with(3, "1.0.0")
            .with(4, "v1"),
        "Status" => new().with(
            1,
            new().with_all(
                1,
                ["RuntimeReady", "NetworkReady"].map(|it| new().with(1, it).with_number(2, 1)),
            ),
        ),
        "PullImage" => new().with(1, "image"),
        "ImageStatus" => new().with(1, new().with(1, "image").with_number(4, 1)),
        "ImageFsInfo" => {
            let usage = new()
                .with_number(1, now)
                .with(2, new().with(1, "/run"))
                .with(3, new())
                .with(4, new());
            new().with(1, &usage).with(2, &usage)
        }
        "RunPodSandbox" | "CreateContainer" => {
            let (sandbox, config) = if method == "RunPodSandbox" {
                (None, first)
            } else {
                (Some(first), request.one(2))
            };
            things.insert(
                now.to_string().into(),
                Thing {
                    sandbox,
                    config,
                    created: now,
                    stopped: false,
                },
            );
            new().with(1, now.to_string())
        }
        "StopPodSandbox" | "StopContainer" => things
            .get_mut(&first.0)
            .map(|it| it.stopped = true)
            .map(|()| new())
            .unwrap_or_default(),
        "RemovePodSandbox" | "RemoveContainer" => {
            things.remove(&first.0).map(|_| new()).unwrap_or_default()
        }
        "PodSandboxStatus" => new().with(
            1,
            things
                .get(&first.0)?
                .as_sandbox(&first.0, 7)
                .with(5, new().with(1, "192.0.2.2")),
        ),
        "ListPodSandbox" => {
            let sandboxes = things
                .iter()
                .filter(|(_, it)| it.sandbox.is_none() && selected(it, 3));
            new().with_all(1, sandboxes.map(|(id, it)| it.as_sandbox(id, 5)))
        }
        "ContainerStatus" => {
            let it = things.get(&first.0)?;
            let status = new()
                .with(1, &first)
                .with(2, it.config.one(1))
                .with_number(3, it.container_state());
            let status = status
                .with_number(4, it.created)
                .with_number(5, it.created)
                .with_number(6, if it.stopped { now } else { 0 });
            new().with(
                1,
                status
                    .with(8, it.config.one(2))
                    .with(9, "image")
                    .with_all(12, it.labels())
                    .with_all(13, it.config.all(10)),
            )
        }
        "ListContainers" => new().with_all(
            1,
            things
                .iter()
                .filter(|(_, it)| selected(it, 4))
                .filter_map(|(id, it)| {
                    let container = new()
                        .with(1, id)
                        .with(2, it.sandbox.as_ref()?)
                        .with(3, it.config.one(1))
                        .with(4, it.config.one(2));
                    let container = container
                        .with_number(6, it.container_state())
                        .with_number(7, it.created);
                    Some(
                        container
                            .with_all(8, it.labels())
                            .with_all(9, it.config.all(10)),
                    )
                }),
        ),
        "RuntimeConfig" | "GetContainerEvents" => return None,
        _ => new(),
    })
}

/// Serves gRPC on a Unix socket, for as long as the runtime lasts.
pub fn serve(socket: &Path) {
    let (listener, things) = (
        tokio::net::UnixListener::bind(socket).unwrap(),
        Arc::new(Mutex::new(BTreeMap::new())),
    );
    let service =
        hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
            let things = things.clone();
            async move {
                let method = request.uri().path().rsplit('/').next().unwrap().to_owned();
                let body = request.into_body().collect().await?.to_bytes();
                let reply = answer(
                    &mut things.lock(),
                    &method,
                    &Message(body.get(5..).unwrap_or_default().into()),
                );
                let status = http::HeaderMap::from_iter([(
                    "grpc-status".parse().unwrap(),
                    if reply.is_some() { 0 } else { 12 }.into(),
                )]);
                let framed = reply.map(|it| {
                    Frame::data(Bytes::from(
                        [&[0][..], &(it.0.len() as u32).to_be_bytes(), &it.0].concat(),
                    ))
                });
                let frames = futures::stream::iter(
                    framed
                        .into_iter()
                        .chain([Frame::trailers(status)])
                        .map(Ok::<_, Infallible>),
                );
                Ok::<_, hyper::Error>(
                    http::Response::builder()
                        .header("content-type", "application/grpc")
                        .body(StreamBody::new(frames))
                        .unwrap(),
                )
            }
        });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(
                hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(stream), service.clone()),
            );
        }
    });
}
