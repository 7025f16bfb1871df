//! The fields inside other attributes: query parameters, cookies and bearer tokens.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use super::path;

/// The text of a header, a path or a parameter.
///
/// Bytes that are not UTF-8 are read as Latin-1, which is what HTTP's older clients send. Replacing
/// them with one character would put `Müller` and `Möller` on one counter.
#[inline]
pub fn decode_text(bytes: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(bytes) {
        Ok(text) => Cow::Borrowed(text),
        Err(_) => bytes.iter().copied().map(char::from).collect(),
    }
}

pub(crate) fn percent_decode(text: &str) -> Cow<'_, str> {
    match Cow::from(percent_decode_str(text)) {
        Cow::Borrowed(_) => Cow::Borrowed(text),
        Cow::Owned(bytes) => decode_text(&bytes).into_owned().into(),
    }
}

/// Reports the value of each field of that name in the text.
pub(super) type Fields = for<'t> fn(&'t str, &str, &mut dyn FnMut(Cow<'t, str>));

pub(super) fn query<'t>(target: &'t str, name: &str, report: &mut dyn FnMut(Cow<'t, str>)) {
    fn decode(text: &str) -> Cow<'_, str> {
        if text.contains('+') {
            return percent_decode(&text.replace('+', " ")).into_owned().into();
        }
        percent_decode(text)
    }
    for field in path::split_target(target).1.split('&') {
        let (field, value) = field.split_once('=').unwrap_or((field, ""));
        if decode(field) == name {
            report(decode(value));
        }
    }
}

/// Frameworks unquote and decode a cookie, so respelling one must not make it a new key.
pub(super) fn cookies<'t>(line: &'t str, name: &str, report: &mut dyn FnMut(Cow<'t, str>)) {
    for (cookie, value) in line.split(';').filter_map(|pair| pair.split_once('=')) {
        if cookie.trim() == name {
            report(percent_decode(value.trim().trim_matches('"')));
        }
    }
}

/// Gateways join repeated `Authorization` headers with commas, so one line may hold several.
pub(super) fn credentials<'t>(line: &'t str, scheme: &str, report: &mut dyn FnMut(Cow<'t, str>)) {
    for token in line.split(',').filter_map(|one| after_scheme(one, scheme)) {
        report(token.into());
    }
}

/// What follows the scheme of an `Authorization` header, if it is this one in any letter case.
#[inline]
pub(super) fn after_scheme<'t>(credentials: &'t str, scheme: &str) -> Option<&'t str> {
    let (written, rest) = credentials.trim().split_once([' ', '\t'])?;
    written.eq_ignore_ascii_case(scheme).then(|| rest.trim_start())
}
