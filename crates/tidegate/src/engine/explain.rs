//! Which limits apply to a request, and why the others do not.

use tidegate_core::Micros;

use super::{
    Engine,
    operate::CounterKey,
    plan::{Keying, Plan, Role, Standing},
};
use crate::{
    Policy, Request, RequestError,
    policy::{
        attributes::{Attribute, Derivation, Source, View, one_view},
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
    /// What was given and had no effect: a name that nothing reads, or a token that is rejected.
    pub ignored: Vec<String>,
    /// Why `deny` or `allow` settles the request, if one does.
    pub settled: Option<String>,
    /// Whether that is `deny`.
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
    /// If it applies: the key that it would charge, and the cost.
    pub charge: Option<(CounterKey, u64)>,
    /// Whether it is in `quota_mode`.
    pub is_alternative: bool,
}

impl Engine {
    /// Says how the policy sees a request, without charging it.
    pub fn explain(&self, request: &Request<'_>) -> Result<Explanation, RequestError> {
        self.explain_showing(request, false)
    }

    /// As [`explain`](Self::explain), with every credential cut short, for a page that others may see.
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
        let (loaded, now) = self.stores.current();
        let policy = &*loaded.policy;
        let mut views = one_view();
        policy.attributes.resolve(request, now, &mut views)?;

        let denied = views.iter().find_map(|view| policy.deny.find(view));
        let allowed = policy.allow.holds_for_all(&views).then(|| held(&policy.allow, &views));
        let settled = denied.map(|matcher| format!("`deny` holds: {matcher}"));
        let settled = settled.or(allowed.map(|matcher| format!("`allow` holds: {matcher}")));

        let (mut limits, mut whole) = (Vec::new(), Plan::default());
        loaded.plan(request, now, &mut whole)?;
        for (position, limit) in (0..).zip(policy.written_limits()) {
            let mut charge = None;
            let (applies, reason) = if settled.is_some() {
                (false, "skipped".to_owned())
            } else if let Some(other) = whole.replacer(policy, position) {
                (false, format!("`{}` replaces it", policy.limits[other as usize].name))
            } else {
                let mut plan = Plan::default();
                let mut keying = Keying::Own;
                if whole.by_address.contains(&position) {
                    keying = Keying::ByAddress(policy.attributes.client_address(request));
                }
                let standing =
                    loaded.plan_limit(position, request, &views, keying, now, &mut plan)?;
                let applies = matches!(
                    standing,
                    Standing::Applies(_) | Standing::Denies(_) | Standing::Banned(_)
                );
                let cost = plan
                    .charges
                    .iter()
                    .find(|charge| charge.role == Role::Own)
                    .map_or(0, |charge| charge.cost);
                if applies {
                    let key = views.iter().find_map(|view| loaded.key_of(position, view, keying));
                    charge = key.map(|key| (key, cost));
                }
                let key = |view: &View<'_>| {
                    loaded.write_key(limit, view, keying, &mut Default::default()).ok()?;
                    Some(loaded.show_key(limit, view, keying, hides_secrets))
                };
                let keys = distinct(views.iter().filter_map(key).filter(|key| !key.is_empty()));
                (applies, reason(policy, limit, standing, &plan, &views, &keys))
            };
            limits.push(LimitExplanation {
                name: limit.name.clone(),
                applies,
                reason,
                charge,
                is_alternative: limit.quota_mode,
            });
        }

        let attributes =
            policy.attributes.list.iter().enumerate().filter(|(at, _)| views[0].covers(*at));
        // A captured segment depends on the limit, and is shown with its key.
        let attributes = attributes.filter(|(_, attribute)| !attribute.name.starts_with("path."));
        let attributes = attributes.map(|(position, attribute)| {
            let shown = views.iter().filter_map(|view| {
                let mut shown =
                    policy.attributes.show(position, &view.at(position)?.value, hides_secrets);
                if hides_secrets && shown.starts_with('/') {
                    policy.hide_captured_secrets(view, &mut shown);
                }
                Some(shown)
            });
            (attribute.name.clone(), distinct(shown))
        });
        Ok(Explanation {
            attributes: attributes.collect(),
            ignored: ignored(policy, request, now),
            settled,
            is_denied: denied.is_some(),
            limits,
        })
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
    keys: &[String],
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
        Standing::Preflight => "a CORS preflight is counted apart".to_owned(),
        Standing::Unheard => "it has to hear how the request ends".to_owned(),
        Standing::Unlimited(_) if limit.is_unlimited => "unlimited".to_owned(),
        Standing::Banned(_) => "an operator has banned this key".to_owned(),
        Standing::Unlimited(None) => "an operator has made this key unlimited".to_owned(),
        Standing::Unlimited(Some(at)) => {
            format!("unlimited, as {}", held(&limit.overrides[at].selects, views))
        }
        Standing::MissingKey(part)
            if limit.counts_rejected_by_address && views[0].is_rejected(&limit.key[part]) =>
        {
            "its credential was rejected, and another limit counts the client".to_owned()
        }
        Standing::MissingKey(part) => format!("its key needs {}, which is absent", part_name(part)),
        Standing::Denies(part) => format!("refuses with 403, as {} is absent", part_name(part)),
        Standing::Applies(special) => {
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
