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
        Err(_) => decode_mixed(bytes).into(),
    }
}

/// The valid parts keep their meaning, or one stray byte would respell all the text around it.
#[cold]
fn decode_mixed(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().copied().map(char::from));
    }
    text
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
    for pair in line.split(';').map(str::trim) {
        let strict = pair.split_once('=').filter(|(cookie, _)| cookie.trim_end() == name);
        let strict = strict.map(|(_, value)| value.trim_start());
        if let Some(value) = strict {
            report(decode_cookie(value));
        }
        if pair.contains([' ', '\t']) {
            let others = cookies_between_spaces(pair, name).filter(|value| Some(*value) != strict);
            others.for_each(|value| report(decode_cookie(value)));
        }
    }
}

/// Python's standard parser also ends a cookie at a space, if another cookie or a flag follows.
fn cookies_between_spaces<'t>(pair: &'t str, name: &str) -> impl Iterator<Item = &'t str> {
    // Each value is scanned to the end of the pair, so their number has to be bounded.
    const MAX_VALUES: usize = 64;
    let values = pair.match_indices(name).filter_map(move |(at, _)| {
        let starts_word = at == 0 || pair[..at].ends_with([' ', '\t']);
        let value = pair[at + name.len()..].trim_start().strip_prefix('=')?;
        starts_word.then(|| value.trim_start())
    });
    values.take(MAX_VALUES).map(|value| {
        let closing_quote = value.strip_prefix('"').and_then(|quoted| quoted.find('"'));
        let end = closing_quote.map(|at| at + 2).or_else(|| value.find([' ', '\t']));
        let (own, rest) = value.split_at(end.unwrap_or(value.len()));
        let is_flag = |word: &str| {
            ["secure", "httponly", "partitioned"].iter().any(|flag| word.eq_ignore_ascii_case(flag))
        };
        if rest.contains('=') || rest.split_whitespace().all(is_flag) { own } else { value }
    })
}

fn decode_cookie(value: &str) -> Cow<'_, str> {
    let unquoted = value.trim_matches('"');
    if !value.starts_with('"') || !value.contains('\\') {
        return percent_decode(unquoted);
    }
    // Inside quotes, a backslash escapes one character, or begins three octal digits.
    let (mut text, mut rest) = (String::new(), unquoted);
    while let Some((before, after)) = rest.split_once('\\') {
        text.push_str(before);
        let mut letters = after.chars();
        if let Some(byte) = after.get(..3).and_then(|digits| u8::from_str_radix(digits, 8).ok()) {
            text.push(byte.into());
            rest = &after[3..];
        } else {
            text.extend(letters.next());
            rest = letters.as_str();
        }
    }
    percent_decode(&(text + rest)).into_owned().into()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invalid_byte_changes_none_of_the_text_beside_it() {
        assert_eq!(percent_decode("/%E5%AF%BC%E5%87%BA;%FF/x"), "/导出;ÿ/x");
        assert_eq!(decode_text(b"u=M\xc3\xbcller; v=M\xfcller"), "u=Müller; v=Müller");
    }

    #[test]
    fn a_cookie_is_found_in_every_spelling_that_a_framework_reads() {
        let values = |line| {
            let mut values = Vec::new();
            cookies(line, "id", &mut |value| values.push(value.into_owned()));
            values
        };
        for line in ["id = aSb", "a=1 id=aSb", "a=1, id=aSb", r#"id="a\123\b""#, "a=1; id=a%53b"] {
            assert_eq!(values(line), ["aSb"], "{line}");
        }
        assert_eq!(values("id=aSb a=1"), ["aSb a=1", "aSb"]);
        assert_eq!(values("id=aSb Secure"), ["aSb Secure", "aSb"]);
        assert_eq!(values("id=Ann Lee; x id2=b"), ["Ann Lee"]);
    }
}
