//! Splits list pages and watch streams into objects as the bytes arrive, so that memory holds a
//! few objects and never a page.

use serde::Deserialize;

use super::{
    MAX_OBJECT,
    cursor::{Cursor, Meta, Stop},
};

/// Reads one item of a list from the cursor. It must have no effect unless it succeeds.
pub(crate) type OnItem<'a> = dyn FnMut(&mut Cursor<'_>) -> Result<(), Stop> + Send + 'a;

/// What a page says about its list.
#[derive(Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ListMeta {
    pub resource_version: String,
    #[serde(rename = "continue")]
    pub next: Option<String>,
}

/// Sizes past which a page is refused.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub object: usize,
    pub page: u64,
    pub items: usize,
    /// How many bytes to gather before parsing. The cut-off object at the end of a batch is parsed
    /// twice, so a batch should hold several.
    pub batch: usize,
}

impl Limits {
    /// We ask for 500 items, and the server accepts no write above 3 MiB. Some aggregated servers
    /// ignore the request for pages, hence the room in `items`.
    pub(crate) const DEFAULT: Self = Self {
        object: MAX_OBJECT,
        page: 2 << 30,
        items: 250_000,
        batch: 96 << 10,
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Expect {
    Open,
    Member,
    AfterMember,
    FirstItem,
    Item,
    AfterItem,
    Nothing,
}

/// One page of a list.
pub(crate) struct Page {
    limits: Limits,
    buffer: Vec<u8>,
    /// The length at which parsing is worth another try. Doubling it keeps a large object linear.
    wanted: usize,
    received: u64,
    expect: Expect,
    items: usize,
    is_list: bool,
    has_items: bool,
    meta: ListMeta,
}

impl Page {
    pub(crate) fn new(limits: Limits) -> Self {
        Self {
            limits,
            buffer: Vec::new(),
            wanted: limits.batch,
            received: 0,
            expect: Expect::Open,
            items: 0,
            is_list: false,
            has_items: false,
            meta: ListMeta::default(),
        }
    }

    /// Takes more bytes, and says whether it did any parsing.
    pub(crate) fn push(&mut self, bytes: &[u8], on_item: &mut OnItem<'_>) -> Result<bool, String> {
        self.received += bytes.len() as u64;
        if self.received > self.limits.page {
            return Err(format!(
                "a page is larger than the limit of {} bytes",
                self.limits.page
            ));
        }
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() < self.wanted {
            return Ok(false);
        }
        self.parse(on_item)?;
        if self.buffer.len() > self.limits.object {
            return Err(format!(
                "an object is larger than the limit of {} bytes",
                self.limits.object
            ));
        }
        self.wanted = (self.buffer.len() * 2)
            .max(self.limits.batch)
            .min(self.limits.object + 1);
        Ok(true)
    }

    /// An answer that is not a whole list must never pass for an empty one.
    pub(crate) fn finish(mut self, on_item: &mut OnItem<'_>) -> Result<ListMeta, String> {
        self.parse(on_item)?;
        if self.expect != Expect::Nothing || Cursor::whole(&self.buffer).peek().is_ok() {
            return Err("the page is cut off, or has trailing bytes".into());
        }
        if !self.is_list || !self.has_items || self.meta.resource_version.is_empty() {
            return Err("it is not a list with items and a resource version".into());
        }
        Ok(self.meta)
    }

    fn parse(&mut self, on_item: &mut OnItem<'_>) -> Result<(), String> {
        let mut buffer = std::mem::take(&mut self.buffer);
        let mut cursor = Cursor::partial(&buffer);
        let (total, mut done) = (cursor.left(), 0);
        loop {
            match self.step(&mut cursor, on_item) {
                Ok(expect) => (self.expect, done) = (expect, total - cursor.left()),
                Err(Stop::Short) => break,
                Err(Stop::Bad(why)) => return Err(why),
            }
        }
        buffer.drain(..done);
        self.buffer = buffer;
        Ok(())
    }

    fn step(&mut self, cursor: &mut Cursor<'_>, on_item: &mut OnItem<'_>) -> Result<Expect, Stop> {
        match self.expect {
            Expect::Open => cursor.expect(b'{').map(|()| Expect::Member),
            Expect::Member => self.member(cursor),
            Expect::AfterMember if cursor.eat(b'}')? => Ok(Expect::Nothing),
            Expect::AfterMember => cursor.expect(b',').map(|()| Expect::Member),
            Expect::FirstItem | Expect::AfterItem if cursor.eat(b']')? => Ok(Expect::AfterMember),
            Expect::AfterItem => cursor.expect(b',').map(|()| Expect::Item),
            Expect::FirstItem | Expect::Item if self.items == self.limits.items => {
                Err(Stop::Bad(format!(
                    "a page has more than the limit of {} items",
                    self.limits.items
                )))
            }
            Expect::FirstItem | Expect::Item => {
                on_item(cursor)?;
                self.items += 1;
                Ok(Expect::AfterItem)
            }
            Expect::Nothing => Err(Stop::Short),
        }
    }

    fn member(&mut self, cursor: &mut Cursor<'_>) -> Result<Expect, Stop> {
        let name = cursor.text()?;
        cursor.expect(b':')?;
        match &*name {
            "items" if self.has_items => {
                return Err(Stop::Bad("a page has two sets of items".into()));
            }
            "items" if cursor.eat(b'[')? => {
                self.has_items = true;
                return Ok(Expect::FirstItem);
            }
            // Go writes an empty slice as `null`.
            "items" => self.has_items = cursor.value().map(|()| true)?,
            "kind" => self.is_list = cursor.text()? != "Status",
            "metadata" => self.meta = cursor.value()?,
            _ => cursor.skip()?,
        }
        Ok(Expect::AfterMember)
    }
}

/// One line of a watch.
#[derive(Debug)]
pub(crate) enum Event<'a> {
    Applied(Meta<'a>, &'a [u8]),
    Deleted(Meta<'a>),
    Bookmark(Meta<'a>),
    Error(&'a [u8]),
}

impl<'a> Event<'a> {
    pub(crate) fn parse(line: &'a [u8]) -> Result<Self, String> {
        Self::read(&mut Cursor::whole(line)).map_err(|stop| stop.why("a watch event is cut off"))
    }

    fn read(cursor: &mut Cursor<'a>) -> Result<Self, Stop> {
        let (mut kind, mut object) = (None, None);
        cursor.members(|cursor, name| match name {
            "type" => cursor.text().map(|text| kind = Some(text)),
            "object" if object.is_some() => Err(Stop::Bad("a watch event has two objects".into())),
            "object" => cursor.head().map(|head| object = Some(head)),
            _ => cursor.skip(),
        })?;
        let bad =
            || Stop::Bad("a watch event lacks a known type, a name or a resource version".into());
        let (metadata, json) = object.filter(|_| cursor.peek().is_err()).ok_or_else(bad)?;
        match kind.as_deref() {
            Some("ERROR") => Ok(Self::Error(json)),
            _ if metadata.resource_version.is_empty() => Err(bad()),
            Some("BOOKMARK") => Ok(Self::Bookmark(metadata)),
            _ if metadata.name.is_empty() => Err(bad()),
            Some("ADDED" | "MODIFIED") => Ok(Self::Applied(metadata, json)),
            Some("DELETED") => Ok(Self::Deleted(metadata)),
            _ => Err(bad()),
        }
    }
}

/// The lines of a watch.
#[derive(Default)]
pub(crate) struct Lines {
    buffer: Vec<u8>,
    /// Where the next line starts.
    start: usize,
    /// There is no line end from `start` up to here.
    searched: usize,
}

impl Lines {
    pub(crate) fn push(&mut self, bytes: &[u8], limit: usize) -> Result<(), String> {
        self.buffer.drain(..self.start);
        (self.searched, self.start) = (self.searched - self.start, 0);
        if self.searched > limit {
            return Err(format!(
                "a watch line is longer than the limit of {limit} bytes"
            ));
        }
        if self.buffer.is_empty() {
            // One large object should not set the size of the buffer for good.
            self.buffer.shrink_to(64 << 10);
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    /// Whether [`take`](Self::take) has a line to give.
    pub(crate) fn has_line(&mut self) -> bool {
        let end = memchr::memchr(b'\n', &self.buffer[self.searched..]);
        self.searched = end.map_or(self.buffer.len(), |end| self.searched + end);
        end.is_some()
    }

    pub(crate) fn take(&mut self) -> Option<&[u8]> {
        if !self.has_line() {
            return None;
        }
        let line = self.start..self.searched;
        self.searched += 1;
        self.start = self.searched;
        Some(&self.buffer[line])
    }

    pub(crate) fn is_mid_line(&self) -> bool {
        self.start < self.buffer.len()
    }
}

#[cfg(test)]
mod tests;
