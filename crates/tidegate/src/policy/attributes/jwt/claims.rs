//! What a token says, once its signature has been checked.

use serde_json::Value as Json;
use tidegate_core::{Micros, SECOND};

use crate::policy::attributes::value::Value;

/// In seconds, on either side of a token's life. Envoy allows 60 and .NET allows 300, and a token
/// that the backend still accepts has to count as its user's.
const CLOCK_SKEW: f64 = 300.0;

pub(crate) struct Claims(pub(super) Json);

impl Claims {
    pub(super) fn is_from(&self, issuers: &[String]) -> bool {
        names_one_of(&self.0["iss"], issuers)
    }

    /// Cognito's access tokens have no `aud`, and name the application in `client_id`.
    pub(super) fn is_for(&self, audiences: &[String]) -> bool {
        names_one_of(self.0.get("aud").unwrap_or(&self.0["client_id"]), audiences)
    }

    pub(super) fn is_valid_at(&self, now: Micros) -> bool {
        let now = now as f64 / SECOND as f64;
        let time = |claim, absent| match &self.0[claim] {
            Json::Null => Some(absent),
            Json::String(text) => text.parse().ok(),
            number => number.as_f64(),
        };
        time("exp", f64::MAX).is_some_and(|expires| now - CLOCK_SKEW <= expires)
            && time("nbf", 0.0).is_some_and(|starts| starts <= now + CLOCK_SKEW)
    }

    pub(crate) fn get(&self, path: &str) -> Option<Value<'static>> {
        let text = |json: &Json| match json {
            Json::String(text) if !text.is_empty() => Some(text.clone()),
            Json::Number(_) | Json::Bool(_) => Some(json.to_string()),
            _ => None,
        };
        match descend(&self.0, path)? {
            Json::Array(members) => {
                let mut members: Vec<String> = members.iter().filter_map(text).collect();
                if members.len() > 1 {
                    Some(Value::Members(members))
                } else {
                    Value::text(members.pop()?)
                }
            }
            scalar => Value::text(text(scalar)?),
        }
    }
}

/// Like Envoy, this ignores a URL's scheme and its final slash. With nothing wanted, anything will do.
fn names_one_of(claim: &Json, wanted: &[String]) -> bool {
    fn bare(name: &str) -> &str {
        name.trim_start_matches("https://").trim_start_matches("http://").trim_end_matches('/')
    }
    let named = claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice);
    let is_wanted = |name| wanted.iter().any(|wanted| bare(wanted) == bare(name));
    wanted.is_empty() || named.iter().filter_map(Json::as_str).any(is_wanted)
}

/// Dots descend into objects, but a claim's own name may hold dots too, as a URL does.
fn descend<'a>(json: &'a Json, path: &str) -> Option<&'a Json> {
    json.get(path).or_else(|| {
        let mut dots = path.match_indices('.');
        dots.find_map(|(dot, _)| descend(json.get(&path[..dot])?, &path[dot + 1..]))
    })
}
