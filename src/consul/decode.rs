//! Decodes a token list as its bytes arrive. The list has no pages, and can be gigabytes long.

use std::{
    borrow::Cow,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use serde::Deserialize;

use super::description;
use crate::{
    internal::json::{
        MAX_OBJECT,
        cursor::{Cursor, Stop},
    },
    pods::PodRef,
};

/// How many tokens one list may have, over all its auth methods.
pub(super) const MAX_TOKENS: usize = 1_000_000;

/// The limit on the length of the accessor ID and the namespace, the two strings that are kept of
/// each token. Real values have at most 64 bytes.
const MAX_NAME: usize = 256;

/// One token in Consul's list, for [`ConsulTokens::map_pod`](super::ConsulTokens::map_pod). Newer
/// versions of Consul list the token's secret too, but this crate never reads it.
#[derive(Debug, Deserialize)]
pub struct TokenInfo<'a> {
    #[serde(borrow, rename = "AccessorID")]
    accessor_id: Cow<'a, str>,
    #[serde(borrow, default, rename = "Description")]
    description: Cow<'a, str>,
    #[serde(borrow, default, rename = "AuthMethod")]
    auth_method: Cow<'a, str>,
    #[serde(default, rename = "Local")]
    local: Option<bool>,
    /// Only Consul Enterprise sends this field and the next.
    #[serde(borrow, default, rename = "Namespace")]
    pub(super) namespace: Cow<'a, str>,
    #[serde(borrow, default, rename = "AuthMethodNamespace")]
    pub(super) auth_method_namespace: Cow<'a, str>,
}

impl TokenInfo<'_> {
    /// The accessor ID.
    pub fn accessor_id(&self) -> &str {
        &self.accessor_id
    }

    /// The description, into which Consul puts the meta of the login.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// The auth method that issued it.
    pub fn auth_method(&self) -> &str {
        &self.auth_method
    }

    /// The default mapping: the meta `pod` (`namespace/name`) and, if it is a UUID, `pod-uid`, as
    /// consul-k8s and [`Login::pod`](super::Login::pod) write them.
    pub fn pod(&self) -> Option<PodRef> {
        description::pod(&self.description)
    }

    /// Whether it was made in the primary datacenter, and is replicated to all the others.
    pub(super) fn is_global(&self) -> bool {
        self.local == Some(false)
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum DecodeError {
    #[error("there are more than the limit of {MAX_TOKENS} tokens")]
    TooManyTokens,
    #[error("a token is larger than the limit of {MAX_OBJECT} bytes")]
    TokenTooLarge,
    #[error("the answer is not a token list: {0}")]
    Malformed(String),
}

/// What may come next in the list.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ExpectedJson {
    Start,
    TokenOrEnd,
    Token,
    CommaOrEnd,
    Nothing,
}

/// Takes the bytes of one answer in pieces of any size, and calls `on_token` for each token.
pub(super) struct ListDecoder<'a, F> {
    on_token: F,
    /// How many tokens have been decoded. The decoders for all the auth methods of one list share
    /// this counter.
    count: &'a AtomicUsize,
    expect: ExpectedJson,
    /// The bytes that have not been decoded yet. Between two calls of `push`, they are the start of
    /// one token.
    buffer: Vec<u8>,
    /// The length of `buffer` at which decoding is worth another try.
    retry_at: usize,
}

impl<'a, F: FnMut(&TokenInfo<'_>)> ListDecoder<'a, F> {
    pub(super) fn new(count: &'a AtomicUsize, on_token: F) -> Self {
        Self {
            on_token,
            count,
            expect: ExpectedJson::Start,
            buffer: Vec::new(),
            retry_at: 0,
        }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) -> Result<(), DecodeError> {
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() < self.retry_at {
            return Ok(());
        }
        self.decode_buffer()?;
        if self.buffer.len() > MAX_OBJECT {
            return Err(DecodeError::TokenTooLarge);
        }
        // Each try decodes the unfinished token from its start. Waiting until the buffer has
        // doubled keeps the total work linear.
        self.retry_at = (self.buffer.len() * 2).min(MAX_OBJECT + 1);
        Ok(())
    }

    /// Checks that the list was complete. A truncated list must not be mistaken for a shorter list.
    pub(super) fn finish(mut self) -> Result<(), DecodeError> {
        self.decode_buffer()?;
        if self.expect != ExpectedJson::Nothing || !self.buffer.trim_ascii().is_empty() {
            let why = "it is cut off, or has trailing bytes";
            return Err(DecodeError::Malformed(why.into()));
        }
        Ok(())
    }

    /// Decodes every token that has arrived completely, and removes those bytes from the buffer.
    fn decode_buffer(&mut self) -> Result<(), DecodeError> {
        let mut buffer = std::mem::take(&mut self.buffer);
        let mut cursor = Cursor::partial(&buffer);
        let available = cursor.left();
        let mut decoded = 0;
        loop {
            match self.step(&mut cursor) {
                Ok(next) => self.expect = next,
                Err(Stop::Short) => break,
                Err(Stop::Bad(why)) => return Err(DecodeError::Malformed(why)),
            }
            decoded = available - cursor.left();
            if self.count.load(Relaxed) > MAX_TOKENS {
                return Err(DecodeError::TooManyTokens);
            }
        }
        buffer.drain(..decoded);
        self.buffer = buffer;
        Ok(())
    }

    /// Reads one token or one piece of punctuation, and says what may follow it.
    fn step(&mut self, cursor: &mut Cursor<'_>) -> Result<ExpectedJson, Stop> {
        match self.expect {
            // Go writes an empty slice as `null`.
            ExpectedJson::Start if cursor.peek()? == b'n' => {
                cursor.value().map(|()| ExpectedJson::Nothing)
            }
            ExpectedJson::Start => cursor.expect(b'[').map(|()| ExpectedJson::TokenOrEnd),
            ExpectedJson::TokenOrEnd | ExpectedJson::CommaOrEnd if cursor.eat(b']')? => {
                Ok(ExpectedJson::Nothing)
            }
            ExpectedJson::CommaOrEnd => cursor.expect(b',').map(|()| ExpectedJson::Token),
            ExpectedJson::TokenOrEnd | ExpectedJson::Token => {
                let token: TokenInfo<'_> = cursor.value()?;
                if token.accessor_id.len() > MAX_NAME || token.namespace.len() > MAX_NAME {
                    return Err(Stop::Bad("an accessor ID or namespace is too long".into()));
                }
                self.count.fetch_add(1, Relaxed);
                (self.on_token)(&token);
                Ok(ExpectedJson::CommaOrEnd)
            }
            ExpectedJson::Nothing => Err(Stop::Short),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::internal::properties::seeded;

    const LIST: &str = r#" [ {"AccessorID": "a", "Description": "é \"]}, \ud83d\ude00",
        "Local": true, "Roles": [{"ID": null}], "CreateIndex": 12.5e+3} , {"AccessorID": "b"}]
    "#;

    /// The accessor IDs in `json`, read in pieces of this size, after `counted` other tokens.
    fn decode(json: &[u8], piece: usize, counted: usize) -> Result<Vec<String>, DecodeError> {
        let mut ids = Vec::new();
        let count = AtomicUsize::new(counted);
        let mut decoder = ListDecoder::new(&count, |it| ids.push(it.accessor_id().to_owned()));
        for piece in json.chunks(piece) {
            decoder.push(piece)?;
        }
        decoder.finish()?;
        Ok(ids)
    }

    #[test]
    fn a_list_reads_the_same_in_pieces_of_any_size() {
        for piece in 1..=LIST.len() {
            assert_eq!(decode(LIST.as_bytes(), piece, 0).unwrap(), ["a", "b"]);
            assert!(decode(b"null\n", piece, 0).unwrap().is_empty());
            assert!(decode(b"[ ]", piece, 0).unwrap().is_empty());
        }
    }

    #[test]
    fn a_list_that_is_cut_off_anywhere_is_refused() {
        let whole = LIST.trim_end().as_bytes();
        for end in 0..whole.len() {
            assert!(decode(&whole[..end], 7, 0).is_err(), "{end}");
        }
    }

    #[test]
    fn the_limit_counts_the_tokens_of_every_auth_method() {
        assert!(decode(LIST.as_bytes(), 7, MAX_TOKENS - 2).is_ok());
        let one_too_many = decode(LIST.as_bytes(), 7, MAX_TOKENS - 1);
        assert_eq!(one_too_many, Err(DecodeError::TooManyTokens));
    }

    #[test]
    fn what_is_kept_of_a_token_is_bounded() {
        for (length, is_ok) in [(MAX_NAME, true), (MAX_NAME + 1, false)] {
            let name = "x".repeat(length);
            let long_id = format!(r#"[{{"AccessorID": "{name}"}}]"#);
            let long_namespace = format!(r#"[{{"AccessorID": "a", "Namespace": "{name}"}}]"#);
            assert_eq!(decode(long_id.as_bytes(), 7, 0).is_ok(), is_ok);
            assert_eq!(decode(long_namespace.as_bytes(), 7, 0).is_ok(), is_ok);
        }
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn it_accepts_exactly_what_serde_accepts_whole(
            json in r#"(\[|null| )(\{"AccessorID":"[ab]"\},?|[\[\],1e ]){0,3}\]?[ 1\]]?"#,
            piece in 1..30usize,
        ) {
            let whole = serde_json::from_str::<Option<Vec<TokenInfo<'_>>>>(&json).ok();
            let ids = whole.map(|list| {
                let tokens = list.iter().flatten();
                tokens.map(|it| it.accessor_id().to_owned()).collect::<Vec<_>>()
            });
            prop_assert_eq!(decode(json.as_bytes(), piece, 0).ok(), ids);
        }
    }
}
