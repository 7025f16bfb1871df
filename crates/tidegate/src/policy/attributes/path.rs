//! One spelling for each path, and the other ways in which a backend might read it.

use std::borrow::Cow;

use smallvec::{SmallVec, smallvec};

use super::fields::percent_decode;

/// Splits a request target into its path and its query.
pub(crate) fn split_target(target: &str) -> (&str, &str) {
    let end = target.bytes().position(|byte| byte == b'?' || byte == b'#');
    let (path, rest) = target.split_at(end.unwrap_or(target.len()));
    let query = rest.strip_prefix('?').and_then(|query| query.split('#').next()).unwrap_or("");
    if !path.starts_with('/')
        && let Some((_scheme, after)) = path.split_once("://")
    {
        return (after.find('/').map_or("/", |start| &after[start..]), query);
    }
    (path, query)
}

/// Every distinct reading of a path, the usual one first. Letter case is kept.
///
/// Backends differ in whether `%2F` separates segments, and in whether and when `..` is resolved.
/// Some also take a backslash for a slash, or drop `;parameters` from a segment.
pub(crate) fn readings(path: &str) -> SmallVec<[Cow<'_, str>; 1]> {
    if let Some(plain) = already_plain(path) {
        return smallvec![Cow::Borrowed(plain)];
    }
    let segments: Vec<_> = path.split('/').map(percent_decode).collect();
    let slash_splits: Vec<&str> = segments.iter().flat_map(|segment| segment.split('/')).collect();
    let escaped: Vec<String> = segments.iter().map(|segment| segment.replace('/', "%2F")).collect();
    let slash_stays: Vec<&str> = escaped.iter().map(String::as_str).collect();

    let backslash_splits: Vec<&str> =
        slash_splits.iter().flat_map(|segment| segment.split('\\')).collect();
    let no_parameters: Vec<&str> =
        slash_splits.iter().filter_map(|segment| segment.split(';').next()).collect();

    let mut readings = SmallVec::new();
    for segments in [slash_splits, slash_stays, backslash_splits, no_parameters] {
        let merged = || segments.iter().copied().filter(|segment| !segment.is_empty());
        for segments in
            [resolve_dots(merged()), resolve_dots(segments.iter().copied()), merged().collect()]
        {
            let reading = Cow::Owned(join(&segments));
            if !readings.contains(&reading) {
                readings.push(reading);
            }
        }
    }
    readings
}

/// The usual reading alone.
pub(crate) fn normalise(path: &str) -> Cow<'_, str> {
    readings(path).into_iter().next().unwrap_or_default()
}

/// The usual reading of a target's path, with its final slash. It is what nginx picks a location by.
pub(crate) fn exact(target: &str) -> Cow<'_, str> {
    let path = split_target(target).0;
    if already_plain(path).is_some() {
        return path.into();
    }
    let (normal, decoded) = (normalise(path), percent_decode(path));
    let is_folder = ["/", "/.", "/.."].iter().any(|end| decoded.ends_with(end));
    if is_folder && normal != "/" { normal + "/" } else { normal }
}

/// A target's path, if it has one reading that is in lower case as it stands. Nearly all do, and this finds
/// out in one pass.
#[inline]
pub(crate) fn as_it_stands(target: &str) -> Option<&str> {
    const SPECIAL: u8 = 1;
    const SPECIAL_AFTER_SLASH: u8 = 2;
    /// For each byte, the class that it is in, and the classes that may not follow it.
    const CLASSES: [(u8, u8); 256] = {
        let (mut table, mut byte) = ([(SPECIAL, SPECIAL); 256], 0u8);
        while byte < 128 {
            table[byte as usize] = match byte {
                b'A'..=b'Z' | b'%' | b';' | b'\\' | b'?' | b'#' => (SPECIAL, SPECIAL),
                b'/' => (SPECIAL_AFTER_SLASH, SPECIAL | SPECIAL_AFTER_SLASH),
                b'.' => (SPECIAL_AFTER_SLASH, SPECIAL),
                _ => (0, SPECIAL),
            };
            byte += 1;
        }
        table
    };
    let mut barred = SPECIAL;
    let needs_work = |byte: u8| {
        let (class, barred_next) = CLASSES[usize::from(byte)];
        class & std::mem::replace(&mut barred, barred_next) != 0
    };
    let end = target.bytes().position(needs_work).unwrap_or(target.len());
    let is_whole =
        target.starts_with('/') && matches!(target.as_bytes().get(end), None | Some(b'?' | b'#'));
    if !is_whole {
        return None;
    }
    let path = target.get(..end)?;
    if end > 1 { path.strip_suffix('/').or(Some(path)) } else { Some(path) }
}

fn already_plain(path: &str) -> Option<&str> {
    let needs_work = |pair: &[u8]| matches!(pair, [b'/', b'/' | b'.'] | [_, b'%' | b';' | b'\\']);
    if !path.starts_with('/') || path.as_bytes().windows(2).any(needs_work) {
        return None;
    }
    Some(path.strip_suffix('/').filter(|rest| !rest.is_empty()).unwrap_or(path))
}

fn resolve_dots<'a>(segments: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut kept = Vec::new();
    for segment in segments {
        match segment {
            "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    kept
}

fn join(segments: &[&str]) -> String {
    let named = segments.iter().filter(|segment| !segment.is_empty());
    let path: String = named.flat_map(|segment| ["/", segment]).collect();
    if path.is_empty() { "/".to_owned() } else { path }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_have_these_readings() {
        for (path, expected) in [
            ("/", &["/"][..]),
            ("/a/B/", &["/a/B"]),
            ("a//b//", &["/a/b"]),
            ("/%6Cogin", &["/login"]),
            ("/%256Cogin", &["/%6Cogin"]),
            ("/100%", &["/100%"]),
            ("/.well-known/x", &["/.well-known/x"]),
            ("/a/./b", &["/a/b", "/a/./b"]),
            ("/../../a", &["/a", "/../../a"]),
            ("/a/%2e%2E/b", &["/b", "/a/../b"]),
            ("/a//../b", &["/b", "/a/b", "/a/../b"]),
            ("/a/..;/b;v=1", &["/a/..;/b;v=1", "/b", "/a/../b"]),
            (r"/a/..\b", &[r"/a/..\b", "/b", "/a/../b"]),
            ("/a%2fb", &["/a/b", "/a%2Fb"]),
            ("/a/..%2Fb", &["/b", "/a/../b", "/a/..%2Fb"]),
        ] {
            assert_eq!(readings(path).as_slice(), expected, "{path}");
        }
    }

    #[test]
    fn the_short_way_agrees_with_the_long() {
        let letters = ["", "/", ".", "a", "A", "%", ";", "?", "#", "é", "\\"];
        let spell = |nth: usize| {
            (0..5).map(|place| letters[nth / 11usize.pow(place) % 11]).collect::<String>()
        };
        let short: Vec<_> = (0..11usize.pow(5))
            .map(spell)
            .filter(|target| as_it_stands(target).is_some())
            .collect();
        assert!(short.contains(&"/a/a/".to_owned()));
        for target in short {
            let path = as_it_stands(&target).unwrap();
            assert!(
                readings(split_target(&target).0)[..] == [path] && path.to_lowercase() == path,
                "{target}"
            );
        }
    }

    #[test]
    fn an_exact_path_keeps_its_case_and_final_slash() {
        for (target, expected) in [
            ("/A/?b", "/A/"),
            ("/A", "/A"),
            ("//a/./b/..", "/a/"),
            ("/a%2F", "/a/"),
            ("/a/..", "/"),
        ] {
            assert_eq!(exact(target), expected);
        }
    }

    #[test]
    fn a_target_splits_into_path_and_query() {
        assert_eq!(split_target("/a?b=/c#d"), ("/a", "b=/c"));
        assert_eq!(split_target("/a#b?c"), ("/a", ""));
        assert_eq!(split_target("http://host/a?b"), ("/a", "b"));
        assert_eq!(split_target("http://host"), ("/", ""));
        assert_eq!(split_target("/go/http://host/a"), ("/go/http://host/a", ""));
    }
}
