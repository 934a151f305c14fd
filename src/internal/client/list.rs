//! Consistent lists, page by page.

use std::pin::pin;

use http_body_util::BodyExt;

use super::{
    Call, Query, ResourceClient, Shape,
    access_retry::{self, OnRetry},
    answer::{broken, nonsense},
    in_time, timed_out,
    transport::Outgoing,
};
use crate::{
    ErrorKind, Result,
    context::Retry,
    internal::{
        deadline,
        json::{
            cursor::{Cursor, Stop},
            page::{ListMeta, OnItem, Page, PageLimits},
        },
    },
};

const PAGE_SIZE: u32 = 500;

/// A page may take this many request timeouts, as long as it never stalls for a whole timeout.
const PAGE_TIMEOUTS: u32 = 4;

/// Where the items of a list go.
pub(crate) struct Items<'a> {
    pub on_item: &'a mut OnItem<'a>,
    pub on_retry: OnRetry<'a>,
    /// If true, a 429 for the first page is returned at once, because the caller backs off. Later pages are always
    /// retried.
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
        let requests = self.endpoint.requests(namespace)?;
        let mut params = query.list_params().limit(PAGE_SIZE);
        loop {
            let mut request =
                Outgoing::new(&call, requests.list(&params))?.accepting(query.shape.accept_list());
            if items.own_backoff && params.continue_token.is_none() {
                request = request.retried_by(Retry::Caller);
            }
            let page = self.page_in_time(&call, &request, &mut items).await;
            let page = page.map_err(|error| query.blame(error))?;
            let next = page.next.filter(|token| !token.is_empty());
            if next.is_none() {
                return Ok(page.resource_version);
            }
            if next == params.continue_token {
                return Err(nonsense(&call, "the same page, over and over"));
            }
            params.continue_token = next;
        }
    }

    /// Lists the metadata of one object, to learn whether lists work.
    pub(crate) async fn try_list(&self, namespace: Option<&str>, query: &Query) -> Result<()> {
        let call = self.endpoint.call("list", namespace, None);
        let built = self
            .endpoint
            .requests(namespace)?
            .list(&query.list_params().limit(1));
        let request = Outgoing::new(&call, built)?
            .accepting(Shape::Metadata.accept_list())
            .retried_by(Retry::Caller);
        let mut items = Items {
            on_item: &mut |cursor| cursor.object().map(drop),
            on_retry: &access_retry::ignore,
            own_backoff: true,
        };
        self.page_in_time(&call, &request, &mut items)
            .await
            .map(drop)
    }

    /// Lists a namespace, or all, and gives what `read` makes of each object.
    pub(crate) async fn list_as<'a, T: Send>(
        &self,
        namespace: impl Into<Option<&'a str>>,
        query: &Query,
        read: impl Fn(&mut Cursor<'_>) -> Result<T, Stop> + Sync,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        let items = Items {
            on_item: &mut |cursor| {
                all.push(read(cursor)?);
                Ok(())
            },
            on_retry: &access_retry::ignore,
            own_backoff: false,
        };
        self.list(namespace.into(), query, items).await?;
        Ok(all)
    }

    /// The JSON of each object. It fails unless the list is complete.
    pub(crate) async fn list_json(
        &self,
        namespace: Option<&str>,
        query: &Query,
    ) -> Result<Vec<Vec<u8>>> {
        let mut all = Vec::new();
        self.list_each(namespace, query, |json| all.push(json.to_vec()))
            .await?;
        Ok(all)
    }

    /// Passes the JSON of each object to `on_object`. After an error, the objects seen so far are only a part.
    pub(crate) async fn list_each(
        &self,
        namespace: Option<&str>,
        query: &Query,
        mut on_object: impl FnMut(&[u8]) + Send,
    ) -> Result<()> {
        let items = Items {
            on_item: &mut |cursor| cursor.object().map(|(_, json)| on_object(json)),
            on_retry: &access_retry::ignore,
            own_backoff: false,
        };
        self.list(namespace, query, items).await.map(drop)
    }

    async fn page_in_time(
        &self,
        call: &Call<'_>,
        request: &Outgoing,
        items: &mut Items<'_>,
    ) -> Result<ListMeta> {
        let limit = self.timeout.saturating_mul(PAGE_TIMEOUTS);
        let page = deadline::before(deadline::after(limit), self.page(call, request, items)).await;
        page.unwrap_or_else(|| {
            let why = format!("a page took more than {limit:?}");
            Err(call.error(ErrorKind::Timeout, &why))
        })
    }

    async fn page(
        &self,
        call: &Call<'_>,
        request: &Outgoing,
        items: &mut Items<'_>,
    ) -> Result<ListMeta> {
        let response =
            in_time(call, self.timeout, self.send(call, request, items.on_retry)).await?;
        let mut body = response.into_body();
        let mut page = Page::new(PageLimits::DEFAULT);
        // One timer serves the whole page, because setting a timer for each of a thousand frames is measurably
        // slower.
        let mut stalls_at = deadline::after(self.timeout);
        let mut alarm = pin!(tokio::time::sleep_until(stalls_at));
        loop {
            let frame = tokio::select! {
                biased;
                frame = body.frame() => frame,
                () = &mut alarm => {
                    if deadline::left(stalls_at).is_zero() {
                        return Err(timed_out(call, self.timeout));
                    }
                    alarm.as_mut().reset(stalls_at);
                    continue;
                }
            };
            let Some(frame) = frame else { break };
            let frame = frame.map_err(|error| broken(call).with_source(error))?;
            stalls_at = deadline::after(self.timeout);
            let Some(bytes) = frame.data_ref() else {
                continue;
            };
            let has_parsed = page.push(bytes, items.on_item);
            if has_parsed.map_err(|why| nonsense(call, &why))? {
                // Decoding is the costly part of a sync, so other tasks get to run between batches.
                tokio::task::yield_now().await;
            }
        }
        page.finish(items.on_item)
            .map_err(|why| nonsense(call, &why))
    }
}
