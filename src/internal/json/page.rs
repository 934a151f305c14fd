//! Splits a page of a list into objects as the bytes arrive, so that memory holds a few objects and
//! never a page.

use serde::Deserialize;

use super::{
    MAX_OBJECT,
    cursor::{Cursor, Stop},
};

/// Reads one item of a list from the cursor. It must have no effect unless it succeeds.
pub(crate) type OnItem<'a> = dyn FnMut(&mut Cursor<'_>) -> Result<(), Stop> + Send + 'a;

/// What a page says about its list.
#[derive(Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ListMeta {
    /// It is empty for some aggregated APIs.
    pub resource_version: String,
    #[serde(rename = "continue")]
    pub next: Option<String>,
}

/// The sizes above which a page is rejected.
#[derive(Clone, Copy)]
pub(crate) struct PageLimits {
    pub object: usize,
    pub page: u64,
    pub items: usize,
    /// How many bytes to gather before parsing. The cut-off object at the end of a batch is parsed
    /// twice, so a batch should hold several.
    pub batch: usize,
}

impl PageLimits {
    /// We ask for 500 items, and the server accepts no write above 3 MiB. Some aggregated servers
    /// ignore the request for pages, hence the room in `items`.
    pub(crate) const DEFAULT: Self = Self {
        object: MAX_OBJECT,
        page: 2 << 30,
        items: 250_000,
        batch: 96 << 10,
    };
}

/// What comes next in a page.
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
    limits: PageLimits,
    buffer: Vec<u8>,
    /// The buffer length at which parsing is tried again. It doubles, so that a large object takes linear time.
    wanted: usize,
    received: u64,
    expect: Expect,
    items: usize,
    is_list: bool,
    has_items: bool,
    meta: ListMeta,
}

impl Page {
    pub(crate) fn new(limits: PageLimits) -> Self {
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

    /// Parses the rest of the page. It fails unless the page is complete, so that a bad response never looks like
    /// an empty list.
    pub(crate) fn finish(mut self, on_item: &mut OnItem<'_>) -> Result<ListMeta, String> {
        self.parse(on_item)?;
        if self.expect != Expect::Nothing || Cursor::whole(&self.buffer).peek().is_ok() {
            return Err("the page is cut off, or has trailing bytes".into());
        }
        if !self.is_list || !self.has_items {
            return Err("it is not a list with items".into());
        }
        Ok(self.meta)
    }

    fn parse(&mut self, on_item: &mut OnItem<'_>) -> Result<(), String> {
        let mut buffer = std::mem::take(&mut self.buffer);
        let mut cursor = Cursor::partial(&buffer);
        let total = cursor.left();
        // A step that runs out of bytes is taken again from its start, when more have come.
        let mut done = 0;
        loop {
            match self.step(&mut cursor, on_item) {
                Ok(expect) => {
                    self.expect = expect;
                    done = total - cursor.left();
                }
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
            "items" => {
                cursor.value::<()>()?;
                self.has_items = true;
            }
            "kind" => self.is_list = cursor.text()? != "Status",
            "metadata" => self.meta = cursor.value()?,
            _ => cursor.skip()?,
        }
        Ok(Expect::AfterMember)
    }
}
