//! Reads JSON that may be cut off anywhere, and finds what identifies an object without decoding it.

use std::borrow::Cow;

use serde::{Deserialize, de::IgnoredAny};

use super::brackets::array_length;
use crate::internal::text::decode_failure;

/// The fields that identify an object. Reading them skips the rest, and allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct Meta<'a> {
    pub name: Cow<'a, str>,
    pub namespace: Cow<'a, str>,
    pub uid: Cow<'a, str>,
    pub resource_version: Cow<'a, str>,
    /// The bytes of the `managedFields` array. They have not been checked to be valid JSON.
    pub managed_fields: &'a [u8],
}

impl<'a> Meta<'a> {
    pub(crate) fn parse(json: &'a [u8]) -> Result<Self, String> {
        Cursor::whole(json)
            .head()
            .map(|(meta, _)| meta)
            .map_err(|stop| stop.why("it is cut off"))
    }

    /// `json`, from which this metadata was read, with `null` for its `managedFields`. That saves building a tree
    /// of several hundred maps only to drop it.
    pub(crate) fn without_managed_fields(&self, json: &'a [u8]) -> Cow<'a, [u8]> {
        match self.around_managed_fields(json) {
            Some([before, after]) => Cow::Owned([before, b"null", after].concat()),
            None => Cow::Borrowed(json),
        }
    }

    /// The bytes before and after `managedFields` in `json`, from which this metadata was read.
    pub(crate) fn around_managed_fields<'j>(&self, json: &'j [u8]) -> Option<[&'j [u8]; 2]> {
        let start = json.element_offset(self.managed_fields.first()?)?;
        let end = start + self.managed_fields.len();
        Some([json.get(..start)?, json.get(end..)?])
    }
}

/// The JSON of an object, starting at its first member that is not `kind` or `apiVersion`. An object in a watch
/// event begins with those two members and an item of a list may not, so only the rest is the same in both.
pub(crate) fn after_type(json: &[u8]) -> &[u8] {
    let mut cursor = Cursor::whole(json);
    if cursor.expect(b'{').is_err() {
        return json;
    }
    loop {
        let rest = cursor.rest;
        let is_type = matches!(cursor.text().as_deref(), Ok("kind" | "apiVersion"));
        let mut skip_value = || {
            cursor.expect(b':')?;
            cursor.skip()?;
            cursor.expect(b',')
        };
        if !is_type || skip_value().is_err() {
            return rest;
        }
    }
}

/// Decodes the metadata of an object, and reads nothing after it.
pub(crate) fn decode_metadata<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, Stop> {
    let mut cursor = Cursor::whole(json);
    cursor.expect(b'{')?;
    loop {
        let name = cursor.text()?;
        cursor.expect(b':')?;
        if name == "metadata" {
            return cursor.value();
        }
        cursor.skip()?;
        cursor.expect(b',')?;
    }
}

/// Why parsing stopped.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// More bytes are needed.
    Short,
    /// The JSON is invalid, whatever bytes follow.
    Bad(String),
}

impl Stop {
    /// The error message, for when no more bytes will come. `short` is the message for JSON that is cut off.
    pub(crate) fn why(self, short: &str) -> String {
        match self {
            Self::Short => short.into(),
            Self::Bad(why) => why,
        }
    }
}

/// A position in JSON.
pub(crate) struct Cursor<'a> {
    rest: &'a [u8],
}

impl<'a> Cursor<'a> {
    pub(crate) fn whole(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    pub(crate) fn partial(bytes: &'a [u8]) -> Self {
        // A number at the very end may continue in the next chunk, and serde would report it as invalid, not as cut
        // off.
        let end = bytes
            .iter()
            .rposition(|byte| !matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E'));
        Self {
            rest: &bytes[..end.map_or(0, |at| at + 1)],
        }
    }

    /// How many bytes are left.
    pub(crate) fn left(&self) -> usize {
        self.rest.len()
    }

    /// The identifying metadata of the next object, and all the object's bytes.
    pub(crate) fn object(&mut self) -> Result<(Meta<'a>, &'a [u8]), Stop> {
        self.object_with(|cursor, _| cursor.skip())
    }

    /// As [`object`](Self::object), where `other` reads each member but the metadata.
    pub(crate) fn object_with(
        &mut self,
        other: impl FnMut(&mut Self, &str) -> Result<(), Stop>,
    ) -> Result<(Meta<'a>, &'a [u8]), Stop> {
        let (meta, json) = self.head_with(other)?;
        if meta.name.is_empty() {
            return Err(Stop::Bad("an object has no name".into()));
        }
        Ok((meta, json))
    }

    /// As [`object`](Self::object), but the object may have no name.
    pub(crate) fn head(&mut self) -> Result<(Meta<'a>, &'a [u8]), Stop> {
        self.head_with(|cursor, _| cursor.skip())
    }

    fn head_with(
        &mut self,
        mut other: impl FnMut(&mut Self, &str) -> Result<(), Stop>,
    ) -> Result<(Meta<'a>, &'a [u8]), Stop> {
        self.peek()?;
        let start = self.rest;
        let mut meta = None;
        self.members(|cursor, name| match name {
            "metadata" if meta.is_some() => {
                Err(Stop::Bad("an object has two sets of metadata".into()))
            }
            "metadata" => cursor.metadata().map(|read| meta = Some(read)),
            _ => other(cursor, name),
        })?;
        Ok((
            meta.unwrap_or_default(),
            &start[..start.len() - self.left()],
        ))
    }

    fn metadata(&mut self) -> Result<Meta<'a>, Stop> {
        let mut meta = Meta::default();
        self.members(|cursor, name| {
            match name {
                "name" => meta.name = cursor.text()?,
                "namespace" => meta.namespace = cursor.text()?,
                "uid" => meta.uid = cursor.text()?,
                "resourceVersion" => meta.resource_version = cursor.text()?,
                "managedFields" if meta.managed_fields.is_empty() && cursor.peek()? == b'[' => {
                    let length = array_length(cursor.rest).ok_or(Stop::Short)?;
                    meta.managed_fields = &cursor.rest[..length];
                    cursor.rest = &cursor.rest[length..];
                }
                _ => cursor.skip()?,
            }
            Ok(())
        })?;
        Ok(meta)
    }

    /// Reads a JSON object. `each` gets the name of a member, and must read its value.
    pub(crate) fn members(
        &mut self,
        mut each: impl FnMut(&mut Self, &str) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        self.expect(b'{')?;
        let mut more = !self.eat(b'}')?;
        while more {
            let name = self.text()?;
            self.expect(b':')?;
            each(self, &name)?;
            more = !self.eat(b'}')?;
            if more {
                self.expect(b',')?;
            }
        }
        Ok(())
    }

    pub(crate) fn value<T: Deserialize<'a>>(&mut self) -> Result<T, Stop> {
        self.peek()?;
        let mut values = serde_json::Deserializer::from_slice(self.rest).into_iter::<T>();
        match values.next() {
            Some(Ok(value)) => {
                self.rest = &self.rest[values.byte_offset()..];
                Ok(value)
            }
            Some(Err(error)) if !error.is_eof() => Err(Stop::Bad(decode_failure(&error))),
            _ => Err(Stop::Short),
        }
    }

    pub(crate) fn text(&mut self) -> Result<Cow<'a, str>, Stop> {
        #[derive(Deserialize)]
        #[serde(transparent)]
        struct Text<'a>(#[serde(borrow)] Cow<'a, str>);
        self.value().map(|Text(text)| text)
    }

    pub(crate) fn skip(&mut self) -> Result<(), Stop> {
        self.value().map(|IgnoredAny| ())
    }

    pub(crate) fn peek(&mut self) -> Result<u8, Stop> {
        let blank = self
            .rest
            .iter()
            .take_while(|byte| matches!(byte, b' ' | b'\t' | b'\r' | b'\n'))
            .count();
        self.rest = &self.rest[blank..];
        self.rest.first().copied().ok_or(Stop::Short)
    }

    pub(crate) fn eat(&mut self, byte: u8) -> Result<bool, Stop> {
        let found = self.peek()? == byte;
        self.rest = &self.rest[usize::from(found)..];
        Ok(found)
    }

    pub(crate) fn expect(&mut self, byte: u8) -> Result<(), Stop> {
        if self.eat(byte)? {
            Ok(())
        } else {
            Err(Stop::Bad(format!("expected {:?}", char::from(byte))))
        }
    }
}
