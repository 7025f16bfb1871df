//! envoyproxy/ratelimit's tree of descriptors, as one limit for each rule.
//!
//! That server walks the tree by the most specific entry at each level, and never goes back. So a rule
//! matches its own values at its own depth, except where a sibling on the way would have been taken.

mod file;

use std::{collections::HashMap, path::Path};

use sha2::{Digest, Sha256};
use tidegate::operate::{is_secret_name, shown};

use crate::draft::{Draft, Limit, Matcher, Value};
pub(crate) use file::paths;
use file::{Domain, Node, RateLimit};

#[derive(Clone, Copy, Default, clap::Args)]
#[group(id = "envoy")]
pub(crate) struct Options {
    /// For envoyproxy/ratelimit's files: let several have one domain, as MERGE_DOMAIN_CONFIG does
    #[arg(long, env = "TIDEGATE_MERGE_DOMAINS", value_parser = clap::builder::BoolishValueParser::new())]
    merge_domains: bool,
    /// For those files: charge refused calls too, as that server does. Needed with apply_on_stream_done
    #[arg(long, env = "TIDEGATE_CHARGE_REFUSED", value_parser = clap::builder::BoolishValueParser::new())]
    charge_refused: bool,
}

/// One level of the way down to a rule.
#[derive(Clone)]
struct Step<'a> {
    node: &'a Node,
    /// The values that a sibling takes first.
    taken: Vec<Value>,
}

struct Translation<'a> {
    draft: Draft,
    options: Options,
    /// For each limit, its domain and its rule.
    sources: Vec<(&'a str, &'a RateLimit)>,
}

pub(crate) fn translate(path: &Path, options: Options) -> anyhow::Result<Draft> {
    let domains = file::read(path, options.merge_domains)?;
    let mut translation = Translation { draft: Draft::default(), options, sources: Vec::new() };
    for domain in &domains {
        translation.walk(domain, &domain.nodes, &mut Vec::new());
    }
    let mut draft = translation.link();
    draft.heading =
        "Imported from envoyproxy/ratelimit. docs/envoy.md lists the differences.".into();
    if !options.charge_refused {
        draft.note(
            "A refused call is charged nowhere. With apply_on_stream_done, set `charge_refused`.",
        );
    }
    draft.settings.descriptor_limits = domains.iter().map(|domain| domain.name.clone()).collect();
    Ok(draft)
}

fn is_wildcard(node: &Node) -> bool {
    node.value().contains('*')
}

/// It matches an empty value too, which no pattern of ours does.
fn takes_anything(node: &Node) -> bool {
    node.value().bytes().all(|byte| byte == b'*')
}

impl<'a> Translation<'a> {
    fn walk(&mut self, domain: &'a Domain, siblings: &'a [Node], way: &mut Vec<Step<'a>>) {
        let mut by_key = HashMap::<&str, Vec<(usize, &Node)>>::new();
        for (position, node) in
            siblings.iter().enumerate().filter(|(_, node)| !node.value().is_empty())
        {
            by_key.entry(&node.key).or_default().push((position, node));
        }
        for (position, node) in siblings.iter().enumerate() {
            let label = || label(domain, way.iter().map(|step| step.node).chain([node]));
            if node.key.contains('*') {
                self.draft.drop_rule(format!(
                    "the rules at and below {} are left out, as a key cannot have a `*`",
                    label()
                ));
                continue;
            }
            let is_exact = !node.value().is_empty() && !is_wildcard(node);
            let rivals = by_key.get(&**node.key).filter(|_| !is_exact).into_iter().flatten();
            let own =
                Value::Pattern(if node.value().is_empty() { "*" } else { node.value() }.to_owned());
            let comes_first = |(at, rival): &&(usize, &Node)| {
                (!is_wildcard(rival) || *at < position || node.value().is_empty())
                    && own.may_overlap(&Value::Pattern(rival.value().to_owned()))
            };
            let rivals: Vec<&Node> = rivals.filter(comes_first).map(|(_, rival)| *rival).collect();
            if rivals.iter().any(|rival| takes_anything(rival)) {
                self.draft
                    .note(format!("{} is left out: a `*` beside it takes every value.", label()));
                continue;
            }
            let taken =
                rivals.iter().map(|rival| Value::Pattern(rival.value().to_owned())).collect();
            way.push(Step { node, taken });
            if let Some(rule) = &node.rate_limit {
                self.add_limit(domain, way, node, rule);
            }
            self.walk(domain, node.children(), way);
            way.pop();
        }
    }

    fn add_limit(
        &mut self,
        domain: &'a Domain,
        way: &[Step<'_>],
        node: &Node,
        rule: &'a RateLimit,
    ) {
        let keys: Vec<&str> = way.iter().map(|step| &**step.node.key).collect();
        let mut selects = Matcher(vec![
            ("domain".into(), vec![Value::exactly(&domain.name)]),
            ("descriptor".into(), vec![Value::exactly(&keys.join(","))]),
        ]);
        let mut limit =
            Limit { name: label(domain, way.iter().map(|step| step.node)), ..Limit::default() };
        for (nth, Step { node, taken }) in way.iter().enumerate() {
            let attribute = attribute(&keys, nth);
            if !takes_anything(node) {
                selects.0.push((attribute.clone(), vec![Value::Pattern(node.value().to_owned())]));
            }
            if !taken.is_empty() {
                limit.except.push(Matcher(vec![(attribute.clone(), taken.clone())]));
            }
            let counts_each_value =
                node.value().is_empty() || is_wildcard(node) && !node.share_threshold.0;
            if counts_each_value && !rule.unlimited.0 {
                limit.key.push(attribute);
                limit.on_missing = limit.on_missing.or(takes_anything(node).then_some("shared"));
            }
        }
        limit.selects.push(selects);
        match rule.period() {
            None => limit.rate = Some("unlimited".into()),
            Some(period) => {
                limit.rate = Some(format!("{}/{period}", rule.requests_per_unit.unwrap_or(0)));
                limit.algorithm = Some("fixed_window");
                (limit.shadow, limit.quota_mode) = (node.shadow_mode.0, node.quota_mode.0);
                limit.charge_refused = self.options.charge_refused;
            }
        }
        let notes = [
            (node.metadata.is_some(), "Its `metadata` is not sent to Envoy."),
            (
                way.iter().any(|step| step.node.detailed_metric.0 || step.node.value_to_metric.0),
                "Metrics are by limit, and never by value.",
            ),
            (
                rule.has_misplaced_setting(),
                "A mode written under `rate_limit` has no effect, there or here.",
            ),
        ];
        limit
            .notes
            .extend(notes.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.to_owned()));
        self.draft.limits.push(limit);
        self.sources.push((&domain.name, rule));
    }

    /// A rule keeps its own name unless another has it too. `replaces` then names each rule of that name.
    fn link(self) -> Draft {
        let Self { mut draft, sources, .. } = self;
        let mut by_name = HashMap::<&str, Vec<usize>>::new();
        for (at, (_, rule)) in
            sources.iter().enumerate().filter(|(_, (_, rule))| !rule.name().is_empty())
        {
            by_name.entry(rule.name()).or_default().push(at);
        }
        for (name, holders) in &by_name {
            if let [only] = holders[..] {
                draft.limits[only].name = (*name).to_owned();
            }
        }
        draft.name_apart();
        for (at, (domain, rule)) in sources.iter().enumerate() {
            let named = rule.replaces().filter_map(|name| by_name.get(name)).flatten();
            let in_reach = named
                .filter(|&&other| sources[other].0 == *domain && !sources[other].1.unlimited.0);
            draft.limits[at].replaces =
                in_reach.map(|&other| draft.limits[other].name.clone()).collect();
        }
        draft
    }
}

fn label<'a>(domain: &Domain, nodes: impl Iterator<Item = &'a Node>) -> String {
    nodes.fold(domain.name.clone(), |label, node| match node.value() {
        "" => format!("{label}.{}", &**node.key),
        value => format!("{label}.{}_{}", &**node.key, value_label(&node.key, value)),
    })
}

/// A limit's name goes to metrics and logs, and a value may be somebody's API key.
fn value_label(key: &str, value: &str) -> String {
    let shown = shown(value, is_secret_name(key));
    // Sixteen bits of a digest tell long values apart. A short one could be worked out from them.
    if shown.ends_with('…') && shown != "…" && shown.len() < 30 {
        let digest = Sha256::digest(value);
        return format!("{shown}{:02x}{:02x}", digest[0], digest[1]);
    }
    shown.into_owned()
}

/// An entry goes by its key, unless that is repeated or means something else to a policy. `path`, say,
/// would lose its case.
fn attribute(keys: &[&str], nth: usize) -> String {
    const SPOKEN_FOR: [&str; 8] =
        ["ip", "method", "host", "path", "exact_path", "bearer", "domain", "descriptor"];
    let key = keys[nth];
    let is_plain =
        key.chars().all(|letter| letter.is_alphanumeric() || matches!(letter, '_' | '-'))
            && !SPOKEN_FOR.iter().any(|name| name.eq_ignore_ascii_case(key))
            && keys.iter().filter(|other| **other == key).count() == 1;
    if is_plain { key.to_owned() } else { format!("entry.{}", nth + 1) }
}
