//! Splits the body of a watch into lines as the bytes arrive.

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
        self.searched -= self.start;
        self.start = 0;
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
