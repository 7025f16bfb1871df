//! The headers that say how a message's body is framed.

use http::{HeaderMap, header};

pub(crate) fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

/// Only `chunked` is ever decoded. A body in another coding as well would be passed on as if it were plain.
#[inline]
pub(crate) fn has_unknown_transfer_coding(headers: &HeaderMap) -> bool {
    let lines = headers.get_all(header::TRANSFER_ENCODING).into_iter();
    let codings = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    let mut codings = codings
        .map(<[u8]>::trim_ascii)
        .filter(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case(b"identity"));
    let Some(first) = codings.next() else { return false };
    !first.eq_ignore_ascii_case(b"chunked") || codings.next().is_some()
}
