//! Finds tokens in a header or a parameter, in every spelling that a common verifier accepts.
//!
//! If the backend lets a user in with a token that we cannot read, that user escapes their limit.
//! Only the header and the payload are signed, so a client can put other text before the token,
//! and can pad or respell its signature.

use base64::{
    Engine, alphabet,
    engine::{GeneralPurpose, GeneralPurposeConfig, general_purpose::NO_PAD},
};

const FORGIVING: GeneralPurposeConfig = NO_PAD.with_decode_allow_trailing_bits(true);
const BASE64: GeneralPurpose = GeneralPurpose::new(&alphabet::URL_SAFE, FORGIVING);

/// Text that has the shape of a token. Nothing about it has been verified.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Token<'a> {
    /// From the token's first character to the end of the line that holds it.
    pub(super) text: &'a str,
    header_end: usize,
    payload_end: usize,
}

impl<'a> Token<'a> {
    pub(super) fn all_in(line: &'a str) -> impl Iterator<Item = Self> {
        line.match_indices('.').filter_map(|(dot, _)| Self::with_first_dot_at(line, dot))
    }

    fn with_first_dot_at(line: &'a str, dot: usize) -> Option<Self> {
        let header = line[..dot].trim_end_matches('=');
        let start = header.trim_end_matches(is_url_safe).len();
        // Both parts are JSON objects, and base64 writes `{` as `e`.
        if !line[start..].starts_with('e') || !line[dot + 1..].starts_with('e') {
            return None;
        }
        let second_dot = dot + 1 + line[dot + 1..].find('.')?;
        Some(Self {
            text: &line[start..],
            header_end: dot - start,
            payload_end: second_dot - start,
        })
    }

    pub(super) fn header(&self) -> Option<Vec<u8>> {
        decode(&self.text[..self.header_end])
    }

    pub(super) fn payload(&self) -> Option<Vec<u8>> {
        decode(&self.text[self.header_end + 1..self.payload_end])
    }

    pub(super) fn signed_part(&self) -> &[u8] {
        &self.text.as_bytes()[..self.payload_end]
    }

    /// The first `length` bytes after the second dot. Some verifiers skip characters that are not
    /// base64 and others stop at them, and this agrees with both.
    pub(super) fn signature(&self, length: usize) -> Option<Vec<u8>> {
        let digits = digits(&self.text[self.payload_end + 1..]).take((length * 4).div_ceil(3));
        BASE64.decode(digits.collect::<Vec<_>>()).ok()
    }
}

fn is_url_safe(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '-' || letter == '_'
}

/// The base64 digits of either alphabet, as those of the URL-safe one.
fn digits(text: &str) -> impl Iterator<Item = u8> {
    text.bytes().filter_map(|byte| match byte {
        b'+' => Some(b'-'),
        b'/' => Some(b'_'),
        _ => is_url_safe(byte.into()).then_some(byte),
    })
}

/// Reads base64 in either alphabet, with or without padding.
pub(super) fn decode(text: &str) -> Option<Vec<u8>> {
    BASE64.decode(digits(text).collect::<Vec<_>>()).ok()
}
