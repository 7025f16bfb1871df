//! The headers that say how a message's body is framed.

use http::{HeaderMap, header};

pub(crate) fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

/// Only `chunked` is ever decoded. A body in another coding as well would be passed on as if it were plain.
#[inline]
pub(crate) fn has_unknown_transfer_coding(headers: &HeaderMap) -> bool {
    let lines = headers.get_all(header::TRANSFER_ENCODING).into_iter();
    let mut codings = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    let is_known = |coding: &[u8]| {
        [&b""[..], b"chunked", b"identity"].iter().any(|known| coding.eq_ignore_ascii_case(known))
    };
    codings.any(|coding| !is_known(coding.trim_ascii()))
}
