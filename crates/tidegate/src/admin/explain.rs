//! Which limits apply to a request, and why the others do not.

use tidegate_core::Micros;

use crate::{
    Engine, Policy, Request, RequestError,
    plan::{CounterKey, Keying, Note, Plan, Standing, key_of, show_key},
    policy::{
        attributes::{Attribute, Derivation, View},
        describe::weight,
        matching::AnyOf,
    },
    request::Source,
    snapshot::{Role, Snapshot},
};

/// How a policy sees a request. It comes from the code that decides, and charges nothing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// Every attribute the policy reads, with its value or values if it has any.
    pub attributes: Vec<(String, Vec<String>)>,
    /// What was given and had no effect: a name that nothing reads, or a token that is rejected.
    pub ignored: Vec<String>,
    /// Why `deny` or `allow` settles the request, if one does.
    pub settled: Option<String>,
    /// Whether the request is on the `deny` list.
    pub is_denied: bool,
    /// Every limit, in the order of the file.
    pub limits: Vec<LimitExplanation>,
}

/// Where one limit stands with a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LimitExplanation {
    /// The limit's name.
    pub name: String,
    /// Whether it has a say in the request.
    pub applies: bool,
    /// What it admits if it does, and why not if it does not.
    pub reason: String,
    /// The key that it would charge, if it applies and the request has one.
    pub key: Option<CounterKey>,
}

impl Engine {
    /// Says how the policy sees a request, without charging it.
    pub fn explain(&self, request: &Request<'_>) -> Result<Explanation, RequestError> {
        self.explain_showing(request, false)
    }

    /// As [`explain`](Self::explain), with every credential cut short, for a page that others may see.
    #[doc(hidden)]
    pub fn explain_without_secrets(
        &self,
        request: &Request<'_>,
    ) -> Result<Explanation, RequestError> {
        let (mut explanation, policy) = (self.explain_showing(request, true)?, self.policy());
        let words = explanation
            .limits
            .iter_mut()
            .map(|limit| &mut limit.reason)
            .chain(&mut explanation.settled);
        words.for_each(|words| *words = policy.without_secrets(words));
        Ok(explanation)
    }

    fn explain_showing(
        &self,
        request: &Request<'_>,
        hides_secrets: bool,
    ) -> Result<Explanation, RequestError> {
        let (snapshot, now) = (self.node.snapshot.load(), self.node.clock().now());
        Plan::trace(&snapshot, request, now, |views, plan| {
            Trace { snapshot: &snapshot, request, views, plan, hides_secrets, now }.explanation()
        })
    }
}

/// A request that was planned with a note on every limit.
struct Trace<'a, 'r, 'v, 'p> {
    snapshot: &'a Snapshot,
    request: &'a Request<'r>,
    views: &'a [View<'v>],
    plan: &'a Plan<'p>,
    hides_secrets: bool,
    now: Micros,
}

impl Trace<'_, '_, '_, '_> {
    fn explanation(&self) -> Explanation {
        let (policy, views) = (&*self.snapshot.policy, self.views);
        let denied = views.iter().find_map(|view| policy.deny.find(view));
        let settled = match denied {
            Some(matcher) => Some(format!("`deny` holds: {matcher}")),
            None if policy.allow.holds_for_all(views) => {
                Some(format!("`allow` holds: {}", held(&policy.allow, views)))
            }
            None => None,
        };
        let positions = 0..policy.written_limits().len() as u32;
        Explanation {
            attributes: self.attributes(),
            ignored: ignored(policy, self.request, self.now),
            limits: positions.map(|position| self.limit(position, settled.is_some())).collect(),
            settled,
            is_denied: denied.is_some(),
        }
    }

    fn attributes(&self) -> Vec<(String, Vec<String>)> {
        let policy = &self.snapshot.policy;
        let show = |position, view: &View<'_>| {
            let mut shown =
                policy.attributes.show(position, &view.at(position)?.value, self.hides_secrets);
            if self.hides_secrets && shown.starts_with('/') {
                policy.hide_captured_secrets(view, &mut shown);
            }
            Some(shown)
        };
        let mut attributes = Vec::new();
        for (position, attribute) in policy.attributes.list.iter().enumerate() {
            // A captured segment depends on the limit, and is shown with its key.
            if self.views[0].covers(position) && !attribute.name.starts_with("path.") {
                let values = distinct(self.views.iter().filter_map(|view| show(position, view)));
                attributes.push((attribute.name.clone(), values));
            }
        }
        attributes
    }

    fn limit(&self, position: u32, is_settled: bool) -> LimitExplanation {
        let policy = &self.snapshot.policy;
        let name = policy.limits[position as usize].name.clone();
        let skipped =
            |reason| LimitExplanation { name: name.clone(), applies: false, reason, key: None };
        if is_settled {
            return skipped("skipped".to_owned());
        }
        if let Some(only) = self.request.only()
            && only != name
        {
            return skipped(format!("only `{only}` is asked"));
        }
        let note = self.plan.notes_in_force(policy).find(|note| note.limit == position);
        if let (None, Some(other)) = (note, self.plan.replacer(policy, position)) {
            return skipped(format!("`{}` replaces it", policy.limits[other as usize].name));
        }
        // The index passes over limits that cannot match.
        let no_match = Note {
            limit: position,
            descriptor: 0,
            standing: Standing::NoMatch,
            keying: Keying::Own,
        };
        let note = note.unwrap_or(&no_match);
        if !matches!(note.standing, Standing::Applies(_)) && !note.standing.stops_request() {
            return skipped(self.reason(note));
        }
        let key =
            self.views.iter().find_map(|view| key_of(self.snapshot, position, view, note.keying));
        LimitExplanation { name, applies: true, reason: self.reason(note), key }
    }

    fn reason(&self, note: &Note) -> String {
        let (policy, views) = (&self.snapshot.policy, self.views);
        let limit = &policy.limits[note.limit as usize];
        let part_name = |part: usize| policy.attributes.name(&limit.key[part]);
        match note.standing {
            Standing::NoMatch => match &limit.selects.matchers[..] {
                [only] if let Some(failed) = views.first().and_then(|view| only.failure(view)) => {
                    format!("`match` needs that {}", failed.wording)
                }
                _ => format!("`match` needs that {}", limit.selects),
            },
            Standing::Excepted => format!("`except` holds: {}", held(&limit.except, views)),
            Standing::Preflight => "a CORS preflight is counted apart".to_owned(),
            Standing::Unreported => "it needs to know how the request completes".to_owned(),
            Standing::Unlimited(_) if limit.is_unlimited => "unlimited".to_owned(),
            Standing::Unlimited(None) => "an operator has made this key unlimited".to_owned(),
            Standing::Unlimited(Some(at)) => {
                format!("unlimited, as {}", held(&limit.overrides[at].selects, views))
            }
            Standing::Banned(_) => "an operator has banned this key".to_owned(),
            Standing::BadCost | Standing::BadCostInShadow => "its cost is not a number".to_owned(),
            Standing::MissingKey(part)
                if limit.counts_rejected_by_address && views[0].is_rejected(&limit.key[part]) =>
            {
                "its credential was rejected, and another limit counts the client".to_owned()
            }
            Standing::MissingKey(part) => {
                format!("its key needs {}, which is absent", part_name(part))
            }
            Standing::Denies(part) => format!("refuses with 403, as {} is absent", part_name(part)),
            Standing::Applies(by_override) => self.charge(note, by_override).unwrap_or_default(),
        }
    }

    fn charge(&self, note: &Note, by_override: Option<usize>) -> Option<String> {
        let mut charges = self.plan.charges.iter().filter(|charge| charge.position() == note.limit);
        let charge =
            charges.find(|charge| matches!(charge.binding.role, Role::Own | Role::Breaker))?;
        let limit = charge.spec();
        let has_key = |view: &&View<'_>| {
            key_of(self.snapshot, note.limit, view, note.keying)
                .is_some_and(|key| !key.bytes.is_empty())
        };
        let show =
            |view| show_key(&self.snapshot.policy, limit, view, note.keying, self.hides_secrets);
        let keys = distinct(self.views.iter().filter(has_key).map(show));
        let whose =
            if keys.is_empty() { "the shared counter".to_owned() } else { keys.join(" and ") };

        let mut reason = format!(
            "charges {} to {whose}, which gets {}",
            charge.cost,
            limit.allowance(&charge.binding.tier)
        );
        if let Some(at) = by_override {
            reason += &format!(", as {}", held(&limit.overrides[at].selects, self.views));
        }
        let scale = charge.binding.limit.controllers.scale(limit, self.now);
        if let Some(throttle) = scale.and_then(|scale| charge.binding.throttled(scale)) {
            reason += &throttle.lowering();
        }
        if charge.holdback.reserved > 0 {
            reason += ", less what is reserved for others";
        }
        if let Some(tenant) = self.plan.tenant(charge) {
            let name = self.snapshot.policy.attributes.show_key(
                &limit.fair_by,
                &self.views[0],
                self.hides_secrets,
            );
            let name = if name.is_empty() { "all requests with no tenant" } else { &name };
            reason += &format!(
                "; when that runs short, the share for {name} has {}",
                weight(Some(tenant.weight))
            );
        }
        if limit.needs_completion() {
            reason += " (behind a gateway, only if that reports how requests end)";
        }
        if charge.is_shadow {
            reason += " (in shadow)";
        }
        Some(reason)
    }
}

#[cfg_attr(not(feature = "jwt"), expect(unused_variables))]
fn ignored(policy: &Policy, request: &Request<'_>, now: Micros) -> Vec<String> {
    let reads = |given: &str, attribute: &Attribute| {
        attribute.name == given
            || given == "ip" && attribute.may_be_rejected
            || match attribute.derivation {
                Derivation::Query(_) | Derivation::ExactPath => given == "path",
                Derivation::Owner => ["host", "domain"].contains(&given),
                Derivation::Cookie(_) => given == "header.cookie",
                Derivation::Bearer => given == "header.authorization",
                Derivation::Claim(_) => {
                    ["header.authorization", "query.access_token"].contains(&given)
                        || given == "path"
                            && request.values("path").any(|path| path.contains("access_token="))
                }
                _ => given == "path" && policy.attributes.reads_path,
            }
    };
    let mut notes = Vec::new();
    for (given, _) in request.attributes() {
        if !policy.attributes.list.iter().any(|attribute| reads(given, attribute)) {
            notes.push(format!("{}: nothing in the policy reads it", given.escape_debug()));
        }
    }
    #[cfg(feature = "jwt")]
    if let Some(verifier) = &policy.attributes.verifier
        && let lines = crate::policy::attributes::lines_with_tokens(request)
        && !lines.is_empty()
        && let Some(why) = verifier.why_rejected(&lines, now)
    {
        notes.push(format!("the token is rejected: {why}"));
    }
    notes
}

fn distinct(values: impl Iterator<Item = String>) -> Vec<String> {
    let mut kept = Vec::new();
    for value in values {
        if !kept.contains(&value) {
            kept.push(value);
        }
    }
    kept
}

fn held(list: &AnyOf, views: &[View<'_>]) -> String {
    views.iter().find_map(|view| list.find(view)).map(ToString::to_string).unwrap_or_default()
}
