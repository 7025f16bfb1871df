//! Policies that namespaces apply, joined to the server's own and confined to the traffic that each owns.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use foldhash::{HashMap, HashSet};

use super::{Compiler, tidy_wordings};
use crate::{
    document::{Document, LoadError, Problem},
    policy::{
        Policy, PolicySpec,
        attributes::{
            Attributes, Derivation, Read,
            owners::{Owners, Tenancy},
            value::Form,
        },
        limit::Limit,
        matching::{AnyOf, Condition, Index, Matcher, Test},
        spec::TextOr,
    },
};

/// For all of a namespace's resources together.
const MAX_REGEX_BYTES: usize = 16 << 20;
const MAX_TIERS: usize = 2_000;
const ASK: &str =
    "whoever runs Tidegate gives it hosts and domains, under `namespaces` in the server's policy";

/// By their source, and whether they ignore case. A resource is compiled again whenever any other changes.
pub(super) type Regexes = parking_lot::Mutex<HashMap<(String, bool), regex_automata::meta::Regex>>;

/// What a namespace's resources have in common.
struct Common {
    /// Of the attributes that they do not define.
    positions: HashMap<String, usize>,
    regex_bytes_left: usize,
    tiers: usize,
}

/// One version of a namespace's policy. Its limits are named `namespace/name/limit`.
#[derive(Debug)]
pub struct Resource {
    namespace: String,
    name: String,
    document: Document,
    spec: PolicySpec,
    regexes: Regexes,
}

/// What came of one resource.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ResourceReport {
    /// Why each version before the one in force cannot be used. With one for each, none is in force.
    pub errors: Vec<LoadError>,
    /// How many limits the one in force has.
    pub limits: usize,
    /// What is allowed in it but probably not meant.
    pub warnings: Vec<Problem>,
}

impl Resource {
    /// The settings that only the server's own policy can have.
    pub const SERVER_SETTINGS: [&str; 9] = [
        "trusted_proxies",
        "client_ip_header",
        "ipv6_prefix",
        "jwt",
        "descriptor_limits",
        "namespaces",
        "secret",
        "public",
        "cors_origins",
    ];

    /// Parses it. The rest is checked by [`Policy::with_resources`].
    pub fn new(namespace: &str, name: &str, document: Document) -> Result<Self, LoadError> {
        let spec: PolicySpec = document.parse("limits: []")?;
        let spans = [
            spec.trusted_proxies.as_ref().map(|list| &list.span),
            spec.client_ip_header.as_ref().map(|at| &at.span),
            spec.ipv6_prefix.as_ref().map(|at| &at.span),
            spec.jwt.as_ref().map(|at| &at.span),
            spec.descriptor_limits.as_ref().map(|list| &list.span),
            spec.namespaces.as_ref().map(|at| &at.span),
            spec.secret.as_ref().map(|list| &list.span),
            spec.public.as_ref().map(|list| &list.span),
            spec.cors_origins.as_ref().map(|list| &list.span),
        ];
        let misplaced =
            spans.into_iter().zip(Self::SERVER_SETTINGS).filter_map(|(span, setting)| {
                let problem =
                    Problem::new(span?.clone(), format!("a resource cannot set `{setting}`"));
                Some(problem.fix("it belongs in the server's own policy"))
            });
        match misplaced.collect::<Vec<_>>() {
            problems if problems.is_empty() => Ok(Self {
                namespace: namespace.into(),
                name: name.into(),
                document,
                spec,
                regexes: Regexes::default(),
            }),
            problems => Err(document.error(problems)),
        }
    }
}

/// A policy, part way through having resources joined to it.
struct Joined {
    policy: Policy,
    attributes: Attributes,
    owners: Arc<Owners>,
    owner: Read,
    deny: Vec<Matcher>,
    has_quotas: bool,
    /// The names that the server's own limits have, or have had.
    own_names: HashSet<String>,
    digest: DefaultHasher,
}

impl Policy {
    /// This policy with the resources' limits in it. Each resource comes as a list of its versions, and the first
    /// that is valid is used. If this policy has no `namespaces`, all traffic is `sole_owner`'s.
    #[doc(hidden)]
    pub fn with_resources(
        &self,
        resources: &[Vec<Arc<Resource>>],
        sole_owner: Option<&str>,
    ) -> (Self, Vec<ResourceReport>) {
        let by_host = sole_owner.map(|owner| ("".into(), owner.into())).into_iter().collect();
        let owners = self
            .owners
            .clone()
            .unwrap_or_else(|| Arc::new(Owners { by_host, ..Owners::default() }));
        let mut attributes = Attributes::clone(&self.attributes);
        attributes.list.extend_from_slice(&self.unread);
        let names = attributes.list.iter().map(|attribute| attribute.name.clone());
        let shared: HashMap<_, _> = names.zip(0..).collect();
        let owner = add_attribute(&mut attributes, "namespace", Derivation::Owner);
        let mut tenancy = Tenancy {
            owners: owners.clone(),
            position: owner.position,
            attributes: HashMap::default(),
        };

        let mut policy = self.clone();
        let built_in = policy.limits.split_off(self.written_limits().len());
        let (deny, has_quotas) =
            (self.deny.matchers.clone(), self.limits.iter().any(|limit| limit.quota_mode));
        let own_names = self.limits.iter().flat_map(|limit| [&*limit.name, limit.stored_name()]);
        let mut joined = Joined {
            policy,
            attributes,
            owners,
            owner,
            deny,
            has_quotas,
            own_names: own_names.map(String::from).collect(),
            digest: DefaultHasher::new(),
        };
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for (nth, versions) in resources.iter().enumerate() {
            by_namespace
                .entry(versions.first().map_or("", |first| &first.namespace))
                .or_default()
                .push(nth);
        }
        let mut reports: Vec<_> = resources.iter().map(|_| ResourceReport::default()).collect();
        for (namespace, members) in by_namespace {
            let start = joined.attributes.list.len();
            let mut common =
                Common { positions: shared.clone(), regex_bytes_left: MAX_REGEX_BYTES, tiers: 0 };
            for nth in members {
                for version in &resources[nth] {
                    match joined.add(version, &mut common, &mut reports[nth]) {
                        Ok(()) => break,
                        Err(error) => reports[nth].errors.push(error),
                    }
                }
            }
            tenancy.attributes.insert(namespace.into(), start..joined.attributes.list.len());
        }

        let Joined { mut policy, attributes, deny, mut digest, .. } = joined;
        policy.index = Index::new(policy.limits.iter().map(|limit| &limit.selects.matchers[..]));
        policy.limits.extend(built_in);
        policy.attributes = Attributes { tenancy: Some(tenancy), ..attributes }.into();
        policy.deny = AnyOf::new(deny).into();
        tidy_wordings(&mut policy.secret_wordings);
        self.version.hash(&mut digest);
        policy.version = digest.finish();
        (policy, reports)
    }
}

impl Joined {
    fn add(
        &mut self,
        resource: &Resource,
        common: &mut Common,
        report: &mut ResourceReport,
    ) -> Result<(), LoadError> {
        let Resource { namespace, name, document, spec, regexes } = resource;
        let whole =
            |message: String, fix| Err(document.error(vec![Problem::new(0..0, message).fix(fix)]));
        if !self.owners.has_any(namespace) {
            return whole(format!("the namespace `{namespace}` owns no traffic"), ASK);
        }
        let tiers: usize = spec
            .limits
            .iter()
            .flatten()
            .map(|limit| 1 + limit.overrides.as_ref().map_or(0, Vec::len))
            .sum();
        if common.tiers + tiers > MAX_TIERS {
            return whole(
                format!("the namespace would have over {MAX_TIERS} limits and overrides"),
                "put customers in tiers, with a table",
            );
        }
        let (before, prefix) = (self.attributes.list.len(), format!("{namespace}/{name}/"));
        let mut compiler = Compiler::new(spec, document, std::mem::take(&mut self.attributes));
        (compiler.compiled, compiler.regex_bytes_left) = (Some(regexes), common.regex_bytes_left);
        #[cfg(feature = "jwt")]
        {
            compiler.has_jwt = compiler.attributes.verifier.is_some();
        }
        let inherited = common
            .positions
            .iter()
            .filter(|(name, _)| !compiler.names.defined.contains_key(name.as_str()));
        compiler.names.positions = inherited.map(|(name, at)| (name.clone(), *at)).collect();
        let (deny, allow) = (compiler.gate(spec.deny.as_ref()), compiler.gate(spec.allow.as_ref()));
        let limits = compiler.limits(spec);
        compiler.check_unread_attributes();
        self.check_reach(resource, &prefix, &mut compiler.problems);

        let Compiler {
            attributes,
            problems,
            warnings,
            secret_wordings,
            names,
            regex_bytes_left,
            ..
        } = compiler;
        self.attributes = attributes;
        if !problems.is_empty() {
            self.attributes.list.truncate(before);
            return Err(document.error(problems));
        }
        let added = (before..).zip(&self.attributes.list[before..]);
        let undefined = added
            .filter(|(_, attribute)| !matches!(attribute.derivation, Derivation::Defined { .. }));
        (common.regex_bytes_left, common.tiers) = (regex_bytes_left, common.tiers + tiers);
        common.positions.extend(undefined.map(|(at, attribute)| (attribute.name.clone(), at)));

        let test =
            Test { exact: [namespace.as_str().into()].into_iter().collect(), ..Test::default() };
        let is_theirs =
            condition(self.owner.clone(), test, format!("the traffic is {namespace}'s"));
        let confined = |matchers: Vec<Matcher>| {
            matchers
                .into_iter()
                .map(|Matcher(rest)| Matcher([is_theirs.clone()].into_iter().chain(rest).collect()))
        };
        self.deny.extend(confined(deny.matchers));
        // Its `allow` lifts its own limits, and nobody else's.
        let is_allowed = (!allow.is_empty()).then(|| {
            let read = add_attribute(
                &mut self.attributes,
                &format!("{prefix}allow"),
                Derivation::Holds(allow.into()),
            );
            Matcher(vec![condition(
                read,
                Test { any_value: true, ..Test::default() },
                "its resource's `allow` holds".into(),
            )])
        });
        let first = self.policy.limits.len() as u32;
        (report.limits, report.warnings) = (limits.len(), warnings);
        for (position, limit) in (first..).zip(limits) {
            let limit = limit.under_prefix(&prefix);
            let selects = if limit.selects.is_empty() {
                vec![Matcher(Vec::new())]
            } else {
                limit.selects.matchers
            };
            self.policy.positions.insert(limit.name.clone(), position);
            self.policy.limits.push(Arc::new(Limit {
                selects: AnyOf::new(confined(selects).collect()),
                except: AnyOf::new(
                    limit.except.matchers.into_iter().chain(is_allowed.clone()).collect(),
                ),
                replaces: limit.replaces.iter().map(|other| first + other).collect(),
                ..limit
            }));
        }
        self.policy.secret_wordings.extend(secret_wordings);
        self.policy
            .secret_captures
            .extend(names.anywhere.secret_captures(&self.attributes, Some(namespace)));
        (prefix, document.text()).hash(&mut self.digest);
        Ok(())
    }

    /// What is confined to nothing would be accepted and never bite, so its author is told.
    fn check_reach(
        &self,
        Resource { namespace, spec, .. }: &Resource,
        prefix: &str,
        problems: &mut Vec<Problem>,
    ) {
        let has_domains = self.owners.by_domain.values().any(|owner| **owner == **namespace);
        let limits = || spec.limits.iter().flatten();
        let lists = limits().flat_map(|limit| &limit.selects).chain(&spec.deny).chain(&spec.allow);
        for (attribute, values) in lists.flat_map(|list| &list.items).flat_map(|matcher| &matcher.0)
        {
            for value in &values.items {
                let is_foreign = match (attribute.as_str(), &value.value) {
                    ("host", TextOr::Text(host)) if !host.contains('*') => {
                        let owner =
                            self.owners.find(None, Some(&Form::Host.normalise(host.into())));
                        owner != Some(namespace) && !has_domains
                    }
                    ("domain", TextOr::Text(domain)) => self
                        .owners
                        .by_domain
                        .get(domain.as_str())
                        .is_some_and(|owner| **owner != **namespace),
                    _ => false,
                };
                let foreign = || {
                    value
                        .problem(format!("this {} is not the namespace's", attribute.value))
                        .fix(ASK)
                };
                problems.extend(is_foreign.then(foreign));
            }
        }
        for limit in limits() {
            let names = [&**limit.name, limit.stored_name()].map(|name| format!("{prefix}{name}"));
            if names.iter().any(|name| self.own_names.contains(name)) {
                problems
                    .push(limit.name.problem("the server's own policy has a limit of this name"));
            }
            if let Some(flag) =
                limit.quota_mode.as_ref().filter(|flag| flag.value && self.has_quotas)
            {
                problems.push(
                    flag.problem("this would stand in for a quota of the server's own")
                        .fix("remove it"),
                );
            }
        }
    }
}

fn add_attribute(attributes: &mut Attributes, name: &str, derivation: Derivation) -> Read {
    Read { position: attributes.add(name, Form::Text, derivation), capture: None }
}

fn condition(read: Read, test: Test, wording: String) -> Condition {
    Condition { read, test, wording, values: Arc::default() }
}
