//! Reads one event of a watch.

use super::cursor::{Cursor, Meta, Stop};

/// One line of a watch.
#[derive(Debug)]
pub(crate) enum WatchEvent<'a> {
    Applied(Meta<'a>, &'a [u8]),
    Deleted(Meta<'a>),
    Bookmark(Meta<'a>),
    Error(&'a [u8]),
}

impl<'a> WatchEvent<'a> {
    pub(crate) fn parse(line: &'a [u8]) -> Result<Self, String> {
        Self::read(&mut Cursor::whole(line)).map_err(|stop| stop.why("a watch event is cut off"))
    }

    fn read(cursor: &mut Cursor<'a>) -> Result<Self, Stop> {
        let mut kind = None;
        let mut object = None;
        cursor.members(|cursor, name| {
            match name {
                "type" => kind = Some(cursor.text()?),
                "object" if object.is_some() => {
                    return Err(Stop::Bad("a watch event has two objects".into()));
                }
                "object" => object = Some(cursor.head()?),
                _ => cursor.skip()?,
            }
            Ok(())
        })?;
        let bad = || Stop::Bad("a watch event lacks a known type, a name or a version".into());
        let has_trailing_bytes = cursor.peek().is_ok();
        if has_trailing_bytes {
            return Err(bad());
        }
        let (meta, json) = object.ok_or_else(bad)?;
        match kind.as_deref() {
            Some("ERROR") => Ok(Self::Error(json)),
            Some("BOOKMARK") if !meta.resource_version.is_empty() => Ok(Self::Bookmark(meta)),
            _ if meta.name.is_empty() => Err(bad()),
            Some("ADDED" | "MODIFIED") => Ok(Self::Applied(meta, json)),
            Some("DELETED") => Ok(Self::Deleted(meta)),
            _ => Err(bad()),
        }
    }
}
