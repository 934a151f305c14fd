//! Reads JSON that may be cut off anywhere, and finds what identifies an object without decoding it.

use std::borrow::Cow;

use serde::{Deserialize, de::IgnoredAny};

use crate::internal::text::decode_failure;

/// The fields that identify an object. Reading them skips the rest, and allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct Meta<'a> {
    pub name: Cow<'a, str>,
    pub namespace: Cow<'a, str>,
    pub uid: Cow<'a, str>,
    pub resource_version: Cow<'a, str>,
    /// The bytes of that array, unchecked.
    pub managed_fields: &'a [u8],
}

impl<'a> Meta<'a> {
    pub(crate) fn parse(json: &'a [u8]) -> Result<Self, String> {
        Cursor::whole(json)
            .head()
            .map(|(meta, _)| meta)
            .map_err(|stop| stop.why("it is cut off"))
    }

    /// `json`, which this was read from, with `null` for its `managedFields`. That saves building a
    /// tree of several hundred maps only to drop it.
    pub(crate) fn without_managed_fields(&self, json: &'a [u8]) -> Cow<'a, [u8]> {
        let cut = self.managed_fields.first().and_then(|first| {
            let start = json.element_offset(first)?;
            Some(
                [
                    json.get(..start)?,
                    b"null",
                    json.get(start + self.managed_fields.len()..)?,
                ]
                .concat(),
            )
        });
        cut.map_or(Cow::Borrowed(json), Cow::Owned)
    }
}

/// Why parsing stopped.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// More bytes are needed.
    Short,
    /// No further byte can mend it.
    Bad(String),
}

impl Stop {
    /// The reason, where no more bytes will come.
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
        // A number at the very end may go on, and serde calls a cut one invalid rather than short.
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

    /// The next object's head, and all its bytes.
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

    /// As [`object`](Self::object), which may have no name.
    pub(crate) fn head(&mut self) -> Result<(Meta<'a>, &'a [u8]), Stop> {
        self.head_with(|cursor, _| cursor.skip())
    }

    fn head_with(
        &mut self,
        mut other: impl FnMut(&mut Self, &str) -> Result<(), Stop>,
    ) -> Result<(Meta<'a>, &'a [u8]), Stop> {
        self.peek()?;
        let (start, mut meta) = (self.rest, None);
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
                    (meta.managed_fields, cursor.rest) = cursor.rest.split_at(length);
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

/// The length of the array that `json` starts with; `None` if it is cut off.
///
/// `managedFields` is nine tenths of an object's metadata: thousands of tiny tokens, and next to no
/// brackets. So this goes from bracket to bracket, and only asks whether each is inside a string.
fn array_length(json: &[u8]) -> Option<usize> {
    let (mut depth, mut in_string, mut previous) = (0, false, 0);
    for at in memchr::memchr2_iter(b'[', b']', json) {
        in_string ^= has_odd_quotes(&json[previous..at]);
        previous = at;
        if !in_string {
            depth += if json[at] == b'[' { 1 } else { -1 };
            if depth == 0 {
                return Some(at + 1);
            }
        }
    }
    None
}

/// Whether an odd number of quotes in `text`, which starts with a bracket, are not escaped.
fn has_odd_quotes(text: &[u8]) -> bool {
    // With no branch in it, this loop is vectorized.
    let (mut odd, mut doubled) = (0, 0);
    for (before, byte) in text.iter().zip(text.get(1..).unwrap_or_default()) {
        odd ^= u8::from(*before != b'\\') & u8::from(*byte == b'"');
        doubled |= u8::from(*before == b'\\') & u8::from(*byte == b'\\');
    }
    if doubled == 0 {
        return odd == 1;
    }
    let step = |(odd, escaped): (bool, bool), byte: &u8| {
        (
            odd ^ (!escaped && *byte == b'"'),
            !escaped && *byte == b'\\',
        )
    };
    text.iter().fold((false, false), step).0
}
