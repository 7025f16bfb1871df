//! nginx picks servers, locations and map entries by the first test that holds. A policy says `match`,
//! `except` and `overrides`. This turns the one into the other.

use std::collections::BTreeMap;

use serde_saphyr::FlowMap;

use crate::draft::{Amounts, Limit, Matcher, Override, Settings, Value};

/// Tests that must all hold. An attribute may have several.
#[derive(Clone, Default)]
pub(super) struct Tests(Vec<(String, Vec<Value>)>);

/// The first entry whose tests hold gives the answer.
pub(super) type Choice<T> = Vec<(Tests, T)>;

impl Tests {
    pub(super) fn one(attribute: &str, values: Vec<Value>) -> Self {
        Self(vec![(attribute.to_owned(), values)])
    }

    pub(super) fn and(&self, other: &Self) -> Self {
        Self([&self.0[..], &other.0].concat())
    }

    /// False only if no request can pass both.
    fn may_overlap(&self, other: &Self) -> bool {
        self.0.iter().all(|(attribute, values)| {
            other.0.iter().filter(|(theirs, _)| theirs == attribute).all(|(_, others)| {
                attribute == "ip"
                    || values.iter().any(|one| others.iter().any(|other| one.may_overlap(other)))
            })
        })
    }

    /// For tests of the path alone.
    pub(super) fn hold_for(&self, path: &str) -> bool {
        let holds = |value: &Value| match value {
            Value::Regex { regex } => {
                regex::Regex::new(regex).is_ok_and(|regex| regex.is_match(path))
            }
            pattern => pattern.may_overlap(&Value::Pattern(path.replace('*', "_"))),
        };
        self.0.iter().all(|(_, values)| values.iter().any(holds))
    }

    /// A matcher names an attribute once, so a further test of it goes through a copy.
    fn to_matcher(&self, settings: &mut Settings) -> Matcher {
        let mut matcher = Matcher::default();
        for (nth, (attribute, values)) in self.0.iter().enumerate() {
            let name =
                match self.0[..nth].iter().filter(|(earlier, _)| earlier == attribute).count() {
                    0 => attribute.clone(),
                    copies => derive(settings, attribute, &(copies + 1).to_string(), None),
                };
            matcher.0.push((name, values.clone()));
        }
        matcher
    }
}

/// Defines an attribute from another, and returns its name.
pub(super) fn derive(
    settings: &mut Settings,
    from: &str,
    suffix: &str,
    default: Option<&str>,
) -> String {
    let name = format!("{}-{suffix}", from.replace('.', "-"));
    let mut definition = BTreeMap::from([("from", from.to_owned())]);
    definition.extend(default.map(|default| ("default", default.to_owned())));
    settings.attributes.insert(name.clone(), FlowMap(definition));
    name
}

/// Gives a limit the `match`, `except` and `overrides` that make this choice. `None` is no limit.
pub(super) fn express(
    choice: &[(&Tests, Option<Amounts>)],
    limit: &mut Limit,
    settings: &mut Settings,
) {
    let limited: Vec<(usize, &Tests, Amounts)> = (0..)
        .zip(choice)
        .filter_map(|(at, (tests, amounts))| Some((at, *tests, (*amounts)?)))
        .collect();
    let Some(&(_, _, usual)) = limited.last() else { return };
    let meets = |tests: &Tests, range: std::ops::Range<usize>| {
        limited.iter().any(|(at, other, _)| range.contains(at) && tests.may_overlap(other))
    };
    // An entry without a limit matters only if it keeps requests from a later one that has it.
    let mut matters: Vec<_> = (0..)
        .zip(choice)
        .filter(|(at, (tests, amounts))| amounts.is_some() || meets(tests, *at..choice.len()))
        .collect();
    limit.amounts = usual;
    if limited.iter().all(|(_, tests, _)| !tests.0.is_empty()) {
        limit.selects = limited.iter().map(|(_, tests, _)| tests.to_matcher(settings)).collect();
    }

    // `except` is the plainer, but it would also beat the entries that come before it.
    matters.retain(|(at, (tests, amounts))| {
        let is_exception = amounts.is_none() && !meets(tests, 0..*at);
        limit.except.extend(is_exception.then(|| tests.to_matcher(settings)));
        !is_exception
    });
    for (nth, (_, (tests, amounts))) in matters.iter().enumerate() {
        let shields_from = |(_, (later, theirs)): &(_, &(&Tests, _))| {
            *theirs != Some(usual) && tests.may_overlap(later)
        };
        if *amounts == Some(usual) && !matters[nth + 1..].iter().any(shields_from) {
            continue;
        }
        let (matcher, unlimited) = (tests.to_matcher(settings), amounts.is_none());
        let mut amounts = amounts.unwrap_or_default();
        amounts.queue = amounts.queue.or(usual.queue.filter(|_| !unlimited).map(|_| 0));
        match limit.overrides.last_mut() {
            Some(FlowMap(last)) if last.amounts == amounts => last.selects.push(matcher),
            _ => limit.overrides.push(FlowMap(Override {
                selects: vec![matcher],
                amounts,
                unlimited,
            })),
        }
    }
}

/// One of nginx's regular expressions, unless it uses something that only PCRE has.
pub(super) fn regex(written: &str, ignores_case: bool) -> Option<Value> {
    let regex = format!("{}{written}", if ignores_case { "(?i)" } else { "" });
    regex::Regex::new(&regex).is_ok().then_some(Value::Regex { regex })
}
