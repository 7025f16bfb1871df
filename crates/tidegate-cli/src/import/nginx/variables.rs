//! A zone's key, worked out from nginx's variables through any `map` and `geo`.

use std::cmp::Reverse;

use ipnet::IpNet;

use super::{
    choice::{Choice, Tests, regex},
    syntax::{Directive, all},
};
use crate::draft::Value;

const MAX_DEPTH: usize = 8;
const MAX_CASES: usize = 1_000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Part {
    Text(String),
    Attribute(String),
    ServerName,
}

/// What a text with variables comes to. The last entry has no tests. An error names what cannot be known.
type Cases = Result<Choice<Vec<Part>>, String>;

fn always(parts: Vec<Part>) -> Choice<Vec<Part>> {
    vec![(Tests::default(), parts)]
}

fn attribute(variable: &str) -> Option<String> {
    let name = match variable {
        "binary_remote_addr" | "remote_addr" => "ip",
        "host" | "http_host" => "host",
        "request_method" => "method",
        "uri" | "document_uri" | "request_uri" => "exact_path",
        _ => {
            return match variable.split_once('_').filter(|(_, name)| !name.is_empty())? {
                ("http", name) => Some(format!("header.{}", name.to_lowercase().replace('_', "-"))),
                ("arg", name) => Some(format!("query.{name}")),
                ("cookie", name) => Some(format!("cookie.{name}")),
                _ => None,
            };
        }
    };
    Some(name.to_owned())
}

pub(super) struct Variables<'a> {
    pub(super) http: &'a [Directive],
}

impl Variables<'_> {
    pub(super) fn expand(&self, text: &str, depth: usize) -> Cases {
        let mut pieces = text.split('$');
        let literal =
            |text: &str| Vec::from_iter((!text.is_empty()).then(|| Part::Text(text.to_owned())));
        let mut cases = always(literal(pieces.next().unwrap_or_default()));
        for piece in pieces {
            let is_in_a_name = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
            let (name, rest) = match piece.strip_prefix('{') {
                Some(braced) => braced.split_once('}').unwrap_or((braced, "")),
                None => piece
                    .split_at(piece.find(|letter| !is_in_a_name(letter)).unwrap_or(piece.len())),
            };
            let values = self.variable(name, depth)?;
            if cases.len() * values.len() > MAX_CASES {
                return Err(format!("${name}, which has more than {MAX_CASES} cases"));
            }
            let joined = cases.iter().flat_map(|(tests, parts)| {
                values.iter().map(|(more, value)| {
                    (tests.and(more), [&parts[..], value, &literal(rest)].concat())
                })
            });
            cases = joined.collect();
        }
        Ok(cases)
    }

    fn variable(&self, name: &str, depth: usize) -> Cases {
        let defines = |directive: &&Directive| {
            matches!(&*directive.name, "map" | "geo")
                && directive.arguments.last().and_then(|last| last.strip_prefix('$')) == Some(name)
        };
        let sets = |set: &&Directive| {
            set.name.starts_with("set") && set.first().strip_prefix('$') == Some(name)
        };
        if let Some(set) = all(self.http).into_iter().find(sets) {
            return Err(format!("${name}, which is set at {}", set.place));
        }
        match (self.http.iter().rfind(defines), attribute(name)) {
            (Some(_), _) if depth == MAX_DEPTH => Err(format!("${name}, whose maps go too deep")),
            (Some(geo), _) if geo.name == "geo" => self::geo(geo),
            (Some(map), _) => self.map(map, depth + 1),
            (None, Some(attribute)) => Ok(always(vec![Part::Attribute(attribute)])),
            (None, None) if name == "server_name" => Ok(always(vec![Part::ServerName])),
            (None, None) => Err(format!("${name}, which a policy cannot know")),
        }
    }

    /// Plain text is tried first and in any case, then regular expressions in order.
    fn map(&self, map: &Directive, depth: usize) -> Cases {
        let unknown = |what: &str| format!("the map at {}, which has {what}", map.place);
        let (mut entries, mut default) = (Vec::new(), "");
        for entry in &map.block {
            match &*entry.name {
                "volatile" if entry.arguments.is_empty() => {}
                "hostnames" if entry.arguments.is_empty() => return Err(unknown("`hostnames`")),
                "default" => default = entry.first(),
                name if map.first().contains("request_uri") && mentions_a_query(name) => {
                    return Err(unknown("a test of the query"));
                }
                name => {
                    let expression = match name.strip_prefix('~') {
                        Some(rest) => regex(rest.trim_start_matches('*'), rest.starts_with('*')),
                        None => regex(
                            &format!(
                                "^{}$",
                                regex::escape(name.strip_prefix('\\').unwrap_or(name))
                            ),
                            true,
                        ),
                    };
                    let expression =
                        expression.ok_or_else(|| unknown("an expression that only PCRE reads"))?;
                    entries.push((name, expression, entry.first()));
                }
            }
        }
        entries.sort_by_key(|(name, ..)| name.starts_with('~'));
        let look_up = |text: &str| {
            let holds = |name: &str, expression: &Value| match expression {
                Value::Regex { regex } if !text.is_empty() => {
                    regex::Regex::new(regex).is_ok_and(|regex| regex.is_match(text))
                }
                _ => name == text,
            };
            entries
                .iter()
                .find(|(name, expression, _)| holds(name, expression))
                .map_or(default, |(.., value)| value)
        };

        let mut choice = Vec::new();
        for (tests, source) in self.expand(map.first(), depth)? {
            let mut values = Choice::new();
            if let [Part::Attribute(attribute)] = &source[..] {
                let mut runs = Vec::<(Vec<Value>, &str)>::new();
                for (name, expression, value) in
                    entries.iter().filter(|(name, ..)| !name.is_empty())
                {
                    let is_plain = name
                        .chars()
                        .all(|letter| letter.is_alphanumeric() || "._-:/".contains(letter));
                    let reads_the_same = match &**attribute {
                        "ip" => name.parse::<std::net::IpAddr>().is_ok(),
                        "method" | "host" => is_plain && !name.contains('/'),
                        _ => is_plain && !name.contains(char::is_alphabetic),
                    };
                    let test =
                        if reads_the_same { Value::exactly(name) } else { expression.clone() };
                    match runs.last_mut() {
                        Some((tests, last)) if last == value => tests.push(test),
                        _ => runs.push((vec![test], value)),
                    }
                }
                if look_up("") != default {
                    runs.push((vec![Value::Pattern("*".into())], default));
                }
                values.extend(
                    runs.into_iter().map(|(tests, value)| (Tests::one(attribute, tests), value)),
                );
                values.push((Tests::default(), look_up("")));
            } else {
                let text = |part: &Part| {
                    if let Part::Text(text) = part { Some(text.clone()) } else { None }
                };
                let text: Option<String> = source.iter().map(text).collect();
                values.push((
                    Tests::default(),
                    look_up(&text.ok_or_else(|| unknown("a source of several parts"))?),
                ));
            }
            for (more, value) in values {
                let cases = self.expand(value, depth)?.into_iter();
                choice.extend(cases.map(|(last, parts)| (tests.and(&more).and(&last), parts)));
                if choice.len() > MAX_CASES {
                    return Err(unknown("too many cases"));
                }
            }
        }
        Ok(choice)
    }
}

fn mentions_a_query(entry: &str) -> bool {
    let marks: &[&str] = if entry.starts_with('~') { &["\\?", "[?", "=", "&"] } else { &["?"] };
    marks.iter().any(|mark| entry.contains(mark))
}

/// The narrowest range wins.
fn geo(geo: &Directive) -> Cases {
    let unknown = |what: &str| format!("the geo at {}, which has {what}", geo.place);
    if geo.arguments.len() > 1 && geo.first() != "$remote_addr" {
        return Err(unknown("an address other than the client's"));
    }
    let (mut ranges, mut default) = (Vec::new(), "");
    for entry in &geo.block {
        let range =
            entry.name.parse().or_else(|_| entry.name.parse::<std::net::IpAddr>().map(IpNet::from));
        match range {
            _ if entry.name == "default" => default = entry.first(),
            Ok(range) => ranges.push((range, entry.first())),
            Err(_) => return Err(unknown(&format!("`{}`", entry.name))),
        }
    }
    ranges.sort_by_key(|(range, value)| (Reverse(range.prefix_len()), *value));
    let text =
        |value: &str| Vec::from_iter((!value.is_empty()).then(|| Part::Text(value.to_owned())));
    let runs = ranges.chunk_by(|one, other| one.1 == other.1).map(|run| {
        let ranges = run.iter().map(|(range, _)| Value::Pattern(range.to_string()));
        (Tests::one("ip", ranges.collect()), text(run[0].1))
    });
    Ok(runs.chain(always(text(default))).collect())
}
