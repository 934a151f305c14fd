//! Consistent lists, page by page.

use std::pin::pin;

use http_body_util::BodyExt;

use super::{
    Outgoing, Query, ResourceClient, broken, nonsense,
    refusal::{self, Doubt},
};
use crate::internal::json::{
    cursor::{Cursor, Stop},
    page::{Limits, ListMeta, OnItem, Page},
};
use crate::{
    ErrorKind, Result,
    internal::{client::Call, deadline},
};

const PAGE_SIZE: &str = "500";

/// A page may take this many request timeouts, so long as it never stalls for a whole one.
const PAGE_TIMEOUTS: u32 = 4;

/// Where the items of a list go.
pub(crate) struct Items<'a> {
    pub on_item: &'a mut OnItem<'a>,
    pub doubt: Doubt<'a>,
    /// Whether a 429 for the first page is an error at once. Later pages are always worth a retry.
    pub own_backoff: bool,
}

impl ResourceClient {
    /// Lists everything, as of a moment after the call began, and returns that resource version.
    /// After an error, the items seen so far are only a part.
    pub(crate) async fn list(
        &self,
        namespace: Option<&str>,
        query: &Query,
        mut items: Items<'_>,
    ) -> Result<String> {
        let call = self.endpoint.call("list", namespace, None);
        let mut token = String::new();
        loop {
            let path = self.endpoint.query_path(
                namespace,
                query,
                &[("limit", PAGE_SIZE), ("continue", &token)],
            )?;
            let own_backoff = items.own_backoff && token.is_empty();
            let request = Outgoing {
                own_backoff,
                ..Outgoing::get(path, query.shape.accept_list())
            };
            let limit = self.timeout.saturating_mul(PAGE_TIMEOUTS);
            let page = deadline::before(
                deadline::after(limit),
                self.page(&call, &request, &mut items),
            )
            .await;
            let slow = || {
                Err(call.error(
                    ErrorKind::Timeout,
                    &format!("a page took more than {limit:?}"),
                ))
            };
            let page = page
                .unwrap_or_else(slow)
                .map_err(|error| query.blame(error))?;
            match page.next.filter(|next| !next.is_empty()) {
                None => return Ok(page.resource_version),
                Some(next) if next == token => {
                    return Err(nonsense(&call, "the same page, over and over"));
                }
                Some(next) => token = next,
            }
        }
    }

    /// Lists a namespace, and gives what `read` makes of each object.
    pub(crate) async fn list_as<T: Send>(
        &self,
        namespace: &str,
        query: &Query,
        read: impl Fn(&mut Cursor<'_>) -> Result<T, Stop> + Sync,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        let on_item: &mut OnItem<'_> = &mut |cursor| read(cursor).map(|item| all.push(item));
        self.list(
            Some(namespace),
            query,
            Items {
                on_item,
                doubt: &refusal::ignore,
                own_backoff: false,
            },
        )
        .await?;
        Ok(all)
    }

    async fn page(
        &self,
        call: &Call<'_>,
        request: &Outgoing,
        items: &mut Items<'_>,
    ) -> Result<ListMeta> {
        let mut body = self
            .in_time(call, self.send(call, request, items.doubt))
            .await?
            .into_body();
        let mut page = Page::new(Limits::DEFAULT);
        // One timer for the page: setting one for each of its thousand frames is a cost that shows.
        let mut stalls_at = deadline::after(self.timeout);
        let mut alarm = pin!(tokio::time::sleep_until(stalls_at));
        loop {
            let frame = tokio::select! {
                biased;
                frame = body.frame() => frame.transpose().map_err(|error| broken(call).with_source(error))?,
                () = &mut alarm => {
                    if deadline::left(stalls_at).is_zero() {
                        return Err(self.timed_out(call));
                    }
                    alarm.as_mut().reset(stalls_at);
                    continue;
                }
            };
            let Some(frame) = frame else { break };
            stalls_at = deadline::after(self.timeout);
            let Some(bytes) = frame.data_ref() else {
                continue;
            };
            if page
                .push(bytes, items.on_item)
                .map_err(|why| nonsense(call, &why))?
            {
                // Decoding is the costly part of a sync. In pieces, it starves no other task.
                tokio::task::yield_now().await;
            }
        }
        page.finish(items.on_item)
            .map_err(|why| nonsense(call, &why))
    }
}
