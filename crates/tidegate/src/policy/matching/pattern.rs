//! Patterns with `*` for any characters and, in paths, `{NAME}` for one segment.

use crate::policy::attributes::{path, value::fold_case};

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    /// What stands between the stars.
    runs: Vec<Vec<Piece>>,
    /// `/api/*` also covers `/api`.
    parent: Option<Box<Pattern>>,
}

#[derive(Clone, Debug)]
enum Piece {
    Literal(String),
    Segment(String),
}

impl Piece {
    /// Comparing with an empty text, whose pointer leads nowhere, stalls some processors for a hundred nanoseconds.
    fn literal(text: String) -> Option<Self> {
        (!text.is_empty()).then_some(Self::Literal(text))
    }
}

/// Told the name and the byte offset of each segment that a run passes over.
type OnSegment<'f> = &'f mut dyn FnMut(&str, usize);

impl Pattern {
    pub(crate) fn text(pattern: &str) -> Self {
        let runs = pattern
            .split('*')
            .map(|run| Piece::literal(run.to_owned()).into_iter().collect())
            .collect();
        Self { runs, parent: None }
    }

    /// A pattern for normalised, case-folded paths.
    pub(crate) fn path(written: &str) -> Result<Self, &'static str> {
        let normal = path::normalise(written);
        let normal = if written.starts_with('*') { &normal[1..] } else { &normal };
        let mut pattern = Self::normal_path(normal)?;
        if let Some(parent) = normal.strip_suffix("/*").filter(|parent| !parent.is_empty()) {
            pattern.parent = Some(Box::new(Self::normal_path(parent)?));
        }
        Ok(pattern)
    }

    fn normal_path(pattern: &str) -> Result<Self, &'static str> {
        let is_whole = |segment: &str| {
            let name = segment.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
            let name = name.filter(|name| !name.is_empty() && !name.contains('*'));
            !name.unwrap_or(segment).contains(['{', '}'])
        };
        if !pattern.split('/').all(is_whole) {
            return Err("`{name}` must be a whole segment, as in `/users/{id}/posts`");
        }
        let piece = |(nth, text): (usize, &str)| match nth % 2 {
            0 => Piece::literal(fold_case(text.into()).into_owned()),
            _ => Some(Piece::Segment(text.to_owned())),
        };
        let run = |run: &str| run.split(['{', '}']).enumerate().filter_map(piece).collect();
        Ok(Self { runs: pattern.split('*').map(run).collect(), parent: None })
    }

    pub(crate) fn captured_names(&self) -> impl Iterator<Item = &str> {
        self.runs.iter().flatten().filter_map(|piece| match piece {
            Piece::Segment(name) => Some(name.as_str()),
            Piece::Literal(_) => None,
        })
    }

    /// The leading segments that every matching path has, without a final slash.
    pub(crate) fn leading_segments(&self) -> &str {
        match self.runs.first().and_then(|run| run.first()) {
            Some(Piece::Literal(start)) => start.rsplit_once('/').map_or("", |(whole, _)| whole),
            _ => "",
        }
    }

    pub(crate) fn matches(&self, text: &str) -> bool {
        self.walk(text, &mut |_, _| {})
    }

    /// If the path matches, how many slashes come before the segment called `name`.
    pub(crate) fn capture(&self, path: &str, name: &str) -> Option<usize> {
        let mut offset = None;
        let matches = self.walk(path, &mut |segment, at| {
            if segment == name {
                offset = Some(at);
            }
        });
        offset.filter(|_| matches).map(|offset| path[..offset].matches('/').count())
    }

    fn walk(&self, text: &str, on_segment: OnSegment<'_>) -> bool {
        self.walk_runs(text, on_segment).is_some()
            || self.parent.as_ref().is_some_and(|parent| parent.walk(text, on_segment))
    }

    /// Each run takes its leftmost place, which leaves the most for the rest. So nothing is tried
    /// twice, and time is linear in the text.
    fn walk_runs(&self, text: &str, on_segment: OnSegment<'_>) -> Option<()> {
        let (first, rest) = self.runs.split_first()?;
        let mut at = match_run(first, text, 0, on_segment)?;
        let Some((last, middle)) = rest.split_last() else {
            return (at == text.len()).then_some(());
        };
        for run in middle {
            at = (at..=text.len()).find_map(|start| match_run(run, text, start, on_segment))?;
        }
        match &last[..] {
            [] => return Some(()),
            [Piece::Literal(end)] => return text[at..].ends_with(end).then_some(()),
            _ => {}
        }
        let ends_the_text = |start| match_run(last, text, start, on_segment) == Some(text.len());
        (at..=text.len()).any(ends_the_text).then_some(())
    }
}

/// Where the run ends, if it matches from `at`.
fn match_run(run: &[Piece], text: &str, mut at: usize, on_segment: OnSegment<'_>) -> Option<usize> {
    for piece in run {
        let rest = text.get(at..)?;
        at += match piece {
            Piece::Literal(literal) => rest.starts_with(literal).then_some(literal.len())?,
            Piece::Segment(name) => {
                on_segment(name, at);
                Some(rest.find('/').unwrap_or(rest.len())).filter(|&length| length > 0)?
            }
        };
    }
    Some(at)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_capture_is_found_by_its_segment() {
        let capture = |pattern, path| Pattern::path(pattern).unwrap().capture(path, "Id");
        assert_eq!(capture("/Users/{Id}/*", "/users/7/posts/1"), Some(2));
        assert_eq!(capture("/users/{Id}/*", "/users/7"), Some(2));
        assert_eq!(capture("*/x/{Id}", "/x/1/x/2"), Some(4));
        assert_eq!(capture("/users/{Id}", "/users/7/posts"), None);
        assert!(Pattern::path("/files/{name}.json").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 500,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_pattern_matches_what_its_regex_does(
            written in r"(/([aé*]{1,3}|\{x\})){1,4}",
            paths in prop::collection::vec("(/[aé]{1,2}){1,5}", 20),
        ) {
            let pattern = Pattern::path(&written).unwrap();
            let regex = match written.strip_suffix("/*") {
                Some(parent) => format!("^{parent}(/*)?$"),
                None => format!("^{written}$"),
            };
            let regex = regex::Regex::new(&regex.replace('*', ".*").replace("{x}", "[^/]+")).unwrap();
            for path in paths {
                assert_eq!(pattern.matches(&path), regex.is_match(&path), "{written} on {path}");
                assert!(!pattern.matches(&path) || path.starts_with(pattern.leading_segments()));
            }
        }
    }
}
