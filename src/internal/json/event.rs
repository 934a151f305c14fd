//! Reads one event of a watch.

use super::cursor::{Cursor, Meta, Stop};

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
