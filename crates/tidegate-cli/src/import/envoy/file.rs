//! envoyproxy/ratelimit's files: what they may hold, and what that server refuses.

use std::{
    collections::HashSet,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use serde::{Deserialize, de::IgnoredAny};
use tidegate::document::{At, Document, Problem, Scalar};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    domain: At<Scalar>,
    descriptors: Option<Vec<Node>>,
}

pub(super) struct Domain {
    pub(super) name: String,
    file: PathBuf,
    pub(super) nodes: Vec<Node>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Node {
    pub(super) key: At<Scalar>,
    value: Option<Scalar>,
    pub(super) rate_limit: Option<At<RateLimit>>,
    descriptors: Option<Vec<Node>>,
    #[serde(default)]
    pub(super) shadow_mode: Flag,
    #[serde(default)]
    pub(super) quota_mode: Flag,
    #[serde(default)]
    pub(super) share_threshold: Flag,
    #[serde(default)]
    pub(super) detailed_metric: Flag,
    #[serde(default)]
    pub(super) value_to_metric: Flag,
    pub(super) metadata: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RateLimit {
    unit: Option<At<Scalar>>,
    pub(super) requests_per_unit: Option<u32>,
    #[serde(default)]
    pub(super) unlimited: Flag,
    name: Option<Scalar>,
    replaces: Option<Vec<At<Replaced>>>,
    // That server takes any of its keywords at any depth, and ignores these when they are here.
    shadow_mode: Option<IgnoredAny>,
    quota_mode: Option<IgnoredAny>,
    share_threshold: Option<IgnoredAny>,
    detailed_metric: Option<IgnoredAny>,
    value_to_metric: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Replaced {
    name: Option<Scalar>,
}

/// A boolean of YAML 1.1, which that server reads.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "Option<Scalar>")]
pub(super) struct Flag(pub(super) bool);

impl TryFrom<Option<Scalar>> for Flag {
    type Error = &'static str;

    fn try_from(written: Option<Scalar>) -> Result<Self, Self::Error> {
        match &*written.as_deref().unwrap_or("no").to_lowercase() {
            "true" | "yes" | "on" | "y" => Ok(Self(true)),
            "false" | "no" | "off" | "n" => Ok(Self(false)),
            _ => Err("write `true` or `false`"),
        }
    }
}

impl Node {
    /// Empty for a bare key.
    pub(super) fn value(&self) -> &str {
        self.value.as_deref().unwrap_or_default()
    }

    pub(super) fn children(&self) -> &[Node] {
        self.descriptors.as_deref().unwrap_or_default()
    }

    /// What that server files it under, and names its statistics by.
    pub(super) fn label(&self) -> String {
        match self.value() {
            "" => self.key.to_string(),
            value => format!("{}_{value}", &**self.key),
        }
    }
}

impl RateLimit {
    /// The unit, as a period in a policy. That server counts all of them from the Unix epoch.
    pub(super) fn period(&self) -> Option<&'static str> {
        Some(match &*self.unit.as_ref()?.to_lowercase() {
            "second" => "s",
            "minute" => "min",
            "hour" => "h",
            "day" => "day",
            "week" => "7day",
            "month" => "30day",
            "year" => "365day",
            _ => return None,
        })
    }

    pub(super) fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    pub(super) fn replaces(&self) -> impl Iterator<Item = &str> {
        self.replaces.iter().flatten().map(|one| one.name.as_deref().unwrap_or_default())
    }

    pub(super) fn has_misplaced_setting(&self) -> bool {
        let Self {
            shadow_mode, quota_mode, share_threshold, detailed_metric, value_to_metric, ..
        } = self;
        [shadow_mode, quota_mode, share_threshold, detailed_metric, value_to_metric]
            .iter()
            .any(|setting| setting.is_some())
    }
}

/// The path and, if it is a folder, all that is in it. Hidden entries, such as Kubernetes' `..data`, are
/// passed over.
pub(crate) fn paths(root: &Path) -> io::Result<Vec<PathBuf>> {
    let is_shown = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let entries = walkdir::WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
    entries.filter_entry(is_shown).map(|entry| Ok(entry?.into_path())).collect()
}

pub(super) fn read(root: &Path, merges_domains: bool) -> anyhow::Result<Vec<Domain>> {
    let mut domains = Vec::<Domain>::new();
    let paths = paths(root).with_context(|| format!("cannot read {}", root.display()))?;
    for path in paths.iter().filter(|path| !path.is_dir()) {
        let document = Document::read(path)?;
        let File { domain, descriptors } = document.parse("domain: my-service")?;
        let (nodes, mut problems) = (descriptors.unwrap_or_default(), Vec::new());
        let earlier = domains.iter().position(|other| *other.name == **domain);
        if domain.is_empty() {
            problems
                .push(domain.problem("the domain is empty").fix("write the one that Envoy sends"));
        } else if let Some(at) = earlier.filter(|_| !merges_domains) {
            let problem = domain.problem(format!(
                "another file has the domain `{}`: {}",
                &**domain,
                domains[at].file.display()
            ));
            problems.push(problem.fix("join the two, or pass --merge-domains"));
        }
        let earlier = earlier.filter(|_| merges_domains);
        check(earlier.map_or(&[], |at| &domains[at].nodes), &nodes, &mut problems);
        ensure!(problems.is_empty(), document.error(problems));
        match earlier {
            Some(at) => domains[at].nodes.extend(nodes),
            None => domains.push(Domain { name: domain.to_string(), file: path.clone(), nodes }),
        }
    }
    ensure!(!domains.is_empty(), "there are no files in {}", root.display());
    Ok(domains)
}

fn check(earlier: &[Node], nodes: &[Node], problems: &mut Vec<Problem>) {
    let mut labels: HashSet<String> = earlier.iter().map(Node::label).collect();
    for node in nodes {
        let mut refuse = |problem: Problem, fix| problems.push(problem.fix(fix));
        if node.key.is_empty() {
            refuse(node.key.problem("the key is empty"), "write the one that Envoy sends");
        }
        if !labels.insert(node.label()) {
            let problem =
                node.key.problem("duplicate descriptor: another here has this key and value");
            refuse(problem, "keep one of the two");
        }
        if node.share_threshold.0 && !node.label().contains('*') {
            refuse(node.key.problem("`share_threshold` needs a value with `*`"), "remove it");
        }
        if let Some(limit) = &node.rate_limit {
            let at_unit = |message| {
                limit.unit.as_ref().map_or(limit.problem(message), |unit| unit.problem(message))
            };
            match (limit.unlimited.0, limit.period()) {
                (true, Some(_)) => {
                    refuse(at_unit("`unlimited` leaves no use for a unit"), "remove it")
                }
                (false, None) => refuse(
                    at_unit("the rate limit has no valid unit"),
                    "write `unit:` and one of second, minute, hour, day, week, month, year",
                ),
                _ => {}
            }
            for (entry, name) in limit.replaces.iter().flatten().zip(limit.replaces()) {
                if name.is_empty() || name == limit.name() {
                    refuse(entry.problem("`replaces` must name another rule"), "remove this entry");
                }
            }
        }
        check(&[], node.children(), problems);
    }
}
