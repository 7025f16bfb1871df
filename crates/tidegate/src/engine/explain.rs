//! Which limits apply to a request, and why the others do not.

use tidegate_core::Micros;

use super::{
    Engine,
    plan::{Plan, Role, Standing},
};
use crate::{
    Policy, Request, RequestError,
    policy::{
        attributes::{Attribute, Derivation, View, one_view},
        limit::Limit,
        matching::AnyOf,
    },
};

/// How a policy sees a request. It comes from the code that decides, and charges nothing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// Every attribute the policy reads, with its value or values if it has any.
    pub attributes: Vec<(String, Vec<String>)>,
    /// What was given and had no effect: a name that nothing reads, or a token that is not believed.
    pub ignored: Vec<String>,
    /// Why `deny` or `allow` settles the request, if one does.
    pub settled: Option<String>,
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
}

impl Engine {
    /// Says how the policy sees a request, without charging it.
    pub fn explain(&self, request: &Request<'_>) -> Result<Explanation, RequestError> {
        let loaded = self.stores.loaded.load();
        let policy = &*loaded.policy;
        let mut views = one_view();
        policy.attributes.resolve(request, self.stores.clock.now(), &mut views)?;

        let denied = views.iter().find_map(|view| policy.deny.find(view));
        let allowed = policy.allow.holds_for_all(&views).then(|| held(&policy.allow, &views));
        let settled = denied.map(|matcher| format!("`deny` holds: {matcher}"));
        let settled = settled.or(allowed.map(|matcher| format!("`allow` holds: {matcher}")));

        let (mut limits, mut whole) = (Vec::new(), Plan::default());
        loaded.plan(request, self.stores.clock.now(), &mut whole)?;
        for (position, limit) in (0..).zip(policy.written_limits()) {
            let (applies, reason) = if settled.is_some() {
                (false, "skipped".to_owned())
            } else if let Some(other) = whole.replacer(policy, position) {
                (false, format!("`{}` replaces it", policy.limits[other as usize].name))
            } else {
                let mut plan = Plan::default();
                let standing = loaded.plan_limit(position, request, &views, &mut plan)?;
                let applies = matches!(standing, Standing::Applies(_) | Standing::Denies(_));
                (applies, reason(policy, limit, standing, &plan, &views))
            };
            limits.push(LimitExplanation { name: limit.name.clone(), applies, reason });
        }

        let attributes = policy.attributes.list.iter().enumerate();
        // A captured segment depends on the limit, and is shown with its key.
        let attributes = attributes.filter(|(_, attribute)| !attribute.name.starts_with("path."));
        let attributes = attributes.map(|(position, attribute)| {
            let present = views.iter().filter_map(|view| view.at(position));
            (attribute.name.clone(), distinct(present.map(|found| found.value.to_string())))
        });
        Ok(Explanation {
            attributes: attributes.collect(),
            ignored: ignored(policy, request, self.stores.clock.now()),
            settled,
            limits,
        })
    }
}

#[cfg_attr(not(feature = "jwt"), expect(unused_variables))]
fn ignored(policy: &Policy, request: &Request<'_>, now: Micros) -> Vec<String> {
    let reads = |given: &str, attribute: &Attribute| {
        attribute.name == given
            || match attribute.derivation {
                Derivation::Query(_) | Derivation::ExactPath => given == "path",
                Derivation::Cookie(_) => given == "header.cookie",
                Derivation::Claim(_) => given == "header.authorization",
                _ => given == "path" && policy.attributes.reads_path,
            }
    };
    let note = |(given, value): (&str, &str)| {
        if !policy.attributes.list.iter().any(|attribute| reads(given, attribute)) {
            return Some(format!("{}: nothing in the policy reads it", given.escape_debug()));
        }
        #[cfg(feature = "jwt")]
        if given == "header.authorization" {
            let doubt = policy.attributes.verifier.as_ref()?.doubt(value, now)?;
            return Some(format!("{given}: the token is not believed: {doubt}"));
        }
        None
    };
    request.attributes().filter_map(note).collect()
}

fn distinct(values: impl Iterator<Item = String>) -> Vec<String> {
    values.fold(Vec::new(), |mut kept, value| {
        kept.extend(Some(value).filter(|value| !kept.contains(value)));
        kept
    })
}

fn held(list: &AnyOf, views: &[View<'_>]) -> String {
    views.iter().find_map(|view| list.find(view)).map(ToString::to_string).unwrap_or_default()
}

fn reason(
    policy: &Policy,
    limit: &Limit,
    standing: Standing,
    plan: &Plan,
    views: &[View<'_>],
) -> String {
    let part_name = |part: usize| policy.attributes.name(&limit.key[part]);
    match standing {
        Standing::NoMatch => match &limit.selects.matchers[..] {
            [only] if let Some(failed) = views.first().and_then(|view| only.failure(view)) => {
                format!("`match` needs that {}", failed.wording)
            }
            _ => format!("`match` needs that {}", limit.selects),
        },
        Standing::Excepted => format!("`except` holds: {}", held(&limit.except, views)),
        Standing::Preflight => "a CORS preflight is not charged to keyed limits".to_owned(),
        Standing::Unheard => "it has to hear how the request ends".to_owned(),
        Standing::Unlimited(_) if limit.is_unlimited => "unlimited".to_owned(),
        Standing::Unlimited(at) => {
            format!("unlimited, as {}", held(&limit.overrides[at].selects, views))
        }
        Standing::MissingKey(part) => format!("its key needs {}, which is absent", part_name(part)),
        Standing::Denies(part) => format!("refuses with 403, as {} is absent", part_name(part)),
        Standing::Applies(special) => {
            let key = |view: &View<'_>| {
                let part = |read| {
                    Some(format!("{}={}", policy.attributes.name(read), view.get(read)?.value))
                };
                let parts: Option<Vec<String>> = limit.key.iter().map(part).collect();
                parts.filter(|parts| !parts.is_empty()).map(|parts| parts.join(", "))
            };
            let keys = distinct(views.iter().filter_map(key));
            let whose =
                if keys.is_empty() { "the shared counter".to_owned() } else { keys.join(" and ") };
            let (tier, cost) = plan
                .charges
                .iter()
                .find(|charge| charge.role == Role::Own)
                .map_or((0, 0), |charge| (charge.tier, charge.cost));
            let mut reason =
                format!("charges {cost} to {whose}, which gets {}", limit.allowance(tier as usize));
            if let Some(at) = special {
                reason += &format!(", as {}", held(&limit.overrides[at].selects, views));
            }
            if limit.needs_the_end() {
                reason += " (but not at a gateway, which never says how a request ends)";
            }
            if limit.shadow {
                reason += " (in shadow)";
            }
            reason
        }
    }
}
