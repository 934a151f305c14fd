//! The tower layer that shows a client's writes to its registry.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body::{Frame, SizeHint};
use kube_client::{Client, client::Body};

use super::{PendingWrites, Registry, registry::SentWrite, reply::Reply, request::WriteRequest};
use crate::internal::{
    client::{send_once, send_unrepeated},
    json::MAX_OBJECT,
};

/// A client that sends everything through `client`, and tells `registry` of its writes.
pub(crate) fn wrap(client: Client, registry: Arc<Registry>) -> Client {
    let namespace = client.default_namespace().to_owned();
    let valid_until = *client.valid_until();
    // kube calls a service on a task of its own, but the future is polled by whoever sent the
    // request. So nothing may happen before that, or a write could not be tied to its reconcile.
    let service = tower::service_fn(move |request| send(client.clone(), registry.clone(), request));
    Client::new(service, namespace).with_valid_until(valid_until)
}

async fn send(
    client: Client,
    registry: Arc<Registry>,
    request: Request<Body>,
) -> kube_client::Result<Response<ReplyBody>> {
    let (head, body) = request.into_parts();
    // A reflector puts this on its lists, so a cache needs no wiring beyond its client.
    if let Some(reflector) = head.extensions.get::<Arc<PendingWrites>>() {
        registry.subscribe(reflector);
    }
    let Some(mut write) = WriteRequest::from_head(&head) else {
        let response = client.send(Request::from_parts(head, body)).await?;
        return Ok(response.map(ReplyBody::unread));
    };

    let is_repeatable = body.try_clone().is_some();
    let body = body.collect_bytes().await?;
    write.read_body(&body);
    let request = Request::from_parts(head, body);
    let generates_name = write.is_create() && write.name.is_none();
    let write = (!write.is_dry_run).then(|| registry.begin(write));

    let response = if !is_repeatable {
        send_once(&client, &request).await?
    } else if generates_name {
        // kube would send it again after a 504, and the server would make a second object.
        send_unrepeated(&client, &request).await?
    } else {
        client.send(request.map(Body::from)).await?
    };

    let Some(write) = write.filter(SentWrite::is_watched) else {
        return Ok(response.map(ReplyBody::unread));
    };
    if let Some(reply) = Reply::from_status(&write.request, response.status()) {
        write.answered(reply);
        return Ok(response.map(ReplyBody::unread));
    }
    Ok(response.map(|body| ReplyBody {
        body,
        write: Some(write),
        copy: Vec::new(),
    }))
}

/// Passes a body on unchanged, and reads along. Whatever it holds, the caller gets what the
/// server sent.
struct ReplyBody {
    body: Body,
    write: Option<SentWrite>,
    copy: Vec<u8>,
}

impl ReplyBody {
    fn unread(body: Body) -> Self {
        Self {
            body,
            write: None,
            copy: Vec::new(),
        }
    }
}

impl http_body::Body for ReplyBody {
    type Data = Bytes;
    type Error = kube_client::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<kube_client::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        let frame = ready!(Pin::new(&mut this.body).poll_frame(cx));
        let Some(write) = this.write.take() else {
            return Poll::Ready(frame);
        };
        match &frame {
            Some(Ok(frame)) if this.copy.len() <= MAX_OBJECT => {
                let bytes = frame.data_ref().map_or(&[][..], |bytes| bytes);
                this.copy.extend_from_slice(bytes);
                this.write = Some(write);
            }
            Some(_) => write.answered(Reply::Unknown),
            None => {
                let reply = Reply::from_body(&write.request, &this.copy);
                write.answered(reply);
            }
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
