//! Claims from bearer tokens, once their signature, issuer, audience and times are checked.

use std::{
    hash::BuildHasher,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use jsonwebtoken::{
    Algorithm, DecodingKey, Validation,
    jwk::{Jwk, PublicKeyUse},
};
use parking_lot::Mutex;
use serde_json::Value as Json;
use tidegate_core::{Micros, SECOND};

use super::value::Value;

/// An issuer whose clock runs a little ahead should not make its fresh tokens anonymous.
const NOT_BEFORE_LEEWAY: f64 = 30.0;
/// A signature costs tens of microseconds to check, and a client repeats its token.
const REMEMBERED_TOKENS: usize = 16_384;
/// A token can be in any of this many places, so that few push each other out before all are full.
const PLACES: usize = 16;
const LONGEST_REMEMBERED_TOKEN: usize = 4_096;

/// Why some text is not a usable JSON Web Key Set.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JwksError {
    /// It is not JSON with a list of `keys`.
    #[error("not a JSON Web Key Set: {0}")]
    Format(#[from] serde_json::Error),
    /// No key in it can check a signature.
    #[error("the key set has no usable signing key")]
    NoKeys,
}

/// The keys of a policy whose `jwks` is a URL. The library makes no requests of its own: fetch the
/// URL, and hand the answer to [`set`](Self::set).
#[derive(Clone, Copy)]
pub struct RemoteKeys<'a> {
    url: &'a str,
    verifier: &'a Verifier,
}

impl RemoteKeys<'_> {
    /// Where the keys are published.
    pub fn url(&self) -> &str {
        self.url
    }

    /// Replaces the keys. On an error the last good ones stay in force.
    pub fn set(&self, jwks: &str) -> Result<(), JwksError> {
        self.verifier.set_jwks(jwks)
    }

    /// Whether any keys have been set. Until then no token from this issuer is believed.
    pub fn are_loaded(&self) -> bool {
        !self.verifier.keys.load().published.is_empty()
    }

    /// Whether a token has named an unknown key since the last call, as after a rotation.
    pub fn take_unknown_key(&self) -> bool {
        self.verifier.saw_unknown_key.swap(false, Relaxed)
    }
}

pub(crate) struct Verifier {
    secret: Option<Key>,
    url: Option<String>,
    keys: ArcSwap<KeySet>,
    issuers: Vec<String>,
    audiences: Vec<String>,
    saw_unknown_key: AtomicBool,
}

#[derive(Clone)]
struct Key {
    id: Option<String>,
    algorithm: Option<Algorithm>,
    key: DecodingKey,
}

/// What was verified is remembered with the keys, so that withdrawing a key forgets its tokens.
struct KeySet {
    published: Vec<Key>,
    verified: Box<[Mutex<Remembered>]>,
    hasher: foldhash::fast::RandomState,
}

/// Each by the hash of its token, the oldest first.
type Remembered = Vec<(u64, Arc<Claims>)>;

impl KeySet {
    fn new(published: Vec<Key>) -> Arc<Self> {
        let verified = (0..REMEMBERED_TOKENS / PLACES).map(|_| Mutex::default()).collect();
        Arc::new(Self { published, verified, hasher: Default::default() })
    }
}

pub(crate) struct Claims {
    token: Box<str>,
    json: Json,
}

impl Verifier {
    pub(crate) fn new(
        secret: Option<&str>,
        url: Option<String>,
        issuers: Vec<String>,
        audiences: Vec<String>,
    ) -> Self {
        let secret = secret.and_then(|secret| DecodingKey::from_secret(secret.as_bytes()).ok());
        Self {
            secret: secret.map(|key| Key { id: None, algorithm: None, key }),
            url,
            keys: KeySet::new(Vec::new()).into(),
            issuers,
            audiences,
            saw_unknown_key: false.into(),
        }
    }

    pub(crate) fn remote_keys(&self) -> Option<RemoteKeys<'_>> {
        Some(RemoteKeys { url: self.url.as_deref()?, verifier: self })
    }

    pub(crate) fn set_jwks(&self, jwks: &str) -> Result<(), JwksError> {
        #[derive(serde::Deserialize)]
        struct Set {
            keys: Vec<Json>,
        }
        // One key of a kind we do not know must not cost us the others.
        let usable = |key: Json| {
            let jwk: Jwk = serde_json::from_value(key).ok()?;
            let key = DecodingKey::from_jwk(&jwk).ok()?;
            let algorithm = jwk.common.key_algorithm.map(Algorithm::try_from).transpose().ok()?;
            let signs = jwk.common.public_key_use != Some(PublicKeyUse::Encryption);
            signs.then_some(Key { id: jwk.common.key_id, algorithm, key })
        };
        let set: Set = serde_json::from_str(jwks.trim_start_matches('\u{feff}'))?;
        let keys: Vec<Key> = set.keys.into_iter().filter_map(usable).collect();
        if keys.is_empty() {
            return Err(JwksError::NoKeys);
        }
        self.keys.store(KeySet::new(keys));
        Ok(())
    }

    /// Keeps the keys fetched for the policy that this one replaces.
    pub(crate) fn inherit(&self, old: &Self) {
        if self.url == old.url && self.remote_keys().is_some_and(|keys| !keys.are_loaded()) {
            self.keys.store(KeySet::new(old.keys.load().published.clone()));
        }
    }

    pub(crate) fn claims(&self, authorization: &str, now: Micros) -> Option<Arc<Claims>> {
        let token = bearer(authorization)?;
        let keys = self.keys.load();
        let hash = keys.hasher.hash_one(token);
        let memory = &keys.verified[hash as usize % keys.verified.len()];
        let is_it =
            |(other, claims): &&(u64, Arc<Claims>)| *other == hash && *claims.token == *token;
        let remembered = memory.lock().iter().find(is_it).map(|(_, claims)| claims.clone());
        let claims = remembered.or_else(|| {
            let claims =
                Arc::new(Claims { token: token.into(), json: self.verify(token, &keys).ok()? });
            if token.len() <= LONGEST_REMEMBERED_TOKEN {
                let mut memory = memory.lock();
                if memory.len() == PLACES {
                    memory.remove(0);
                }
                memory.push((hash, claims.clone()));
            }
            Some(claims)
        })?;
        claims.hold_at(now).then_some(claims)
    }

    /// Why a token gives no claims, for `explain`.
    pub(crate) fn doubt(&self, authorization: &str, now: Micros) -> Option<String> {
        let Some(token) = bearer(authorization) else {
            return Some("it does not start with `Bearer `".to_owned());
        };
        match self.verify(token, &self.keys.load()) {
            Ok(json) => (!Claims { token: token.into(), json }.hold_at(now))
                .then(|| "it has expired, or is not yet valid".to_owned()),
            Err(None) => Some("no key fits its algorithm and `kid`".to_owned()),
            Err(Some(error)) => Some(error.to_string()),
        }
    }

    /// Fails with `None` if no key suits the token.
    fn verify(
        &self,
        token: &str,
        keys: &KeySet,
    ) -> Result<Json, Option<jsonwebtoken::errors::Error>> {
        let header = jsonwebtoken::decode_header(token)?;
        let mut validation = Validation::new(header.alg);
        // Times are checked on every use, and on our clock.
        validation.validate_exp = false;
        validation.validate_aud = !self.audiences.is_empty();
        validation.required_spec_claims.clear();
        for (claim, wanted, setting) in [
            ("iss", &self.issuers, &mut validation.iss),
            ("aud", &self.audiences, &mut validation.aud),
        ] {
            if !wanted.is_empty() {
                *setting = Some(wanted.iter().cloned().collect());
                validation.required_spec_claims.insert(claim.to_owned());
            }
        }

        if header.kid.is_some() && !keys.published.iter().any(|key| key.id == header.kid) {
            self.saw_unknown_key.store(true, Relaxed);
        }
        // The token names its algorithm, but only among those of the key's own family: a public
        // key is never used as an HMAC secret.
        let suits = |key: &&Key| {
            key.key.family() == header.alg.family()
                && key.algorithm.is_none_or(|algorithm| algorithm == header.alg)
                && (key.id.is_none() || header.kid.is_none() || key.id == header.kid)
        };
        let mut failure = None;
        for key in self.secret.iter().chain(&keys.published).filter(suits) {
            match jsonwebtoken::decode(token, &key.key, &validation) {
                Ok(token) => return Ok(token.claims),
                Err(error) => failure = Some(error),
            }
        }
        Err(failure)
    }
}

fn bearer(authorization: &str) -> Option<&str> {
    let (scheme, token) = authorization.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

impl Claims {
    fn hold_at(&self, now: Micros) -> bool {
        let now = now as f64 / SECOND as f64;
        let holds = |claim, test: &dyn Fn(f64) -> bool| {
            self.json.get(claim).is_none_or(|time: &Json| time.as_f64().is_some_and(test))
        };
        holds("exp", &|expires| now < expires)
            && holds("nbf", &|starts| starts <= now + NOT_BEFORE_LEEWAY)
    }

    pub(crate) fn get(&self, path: &str) -> Option<Value<'static>> {
        let text = |json: &Json| match json {
            Json::String(text) => Some(text.clone()).filter(|text| !text.is_empty()),
            Json::Number(_) | Json::Bool(_) => Some(json.to_string()),
            _ => None,
        };
        match descend(&self.json, path)? {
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

/// Dots descend into objects, but a claim's own name may hold dots too, as a URL does.
fn descend<'a>(json: &'a Json, path: &str) -> Option<&'a Json> {
    json.get(path).or_else(|| {
        let mut dots = path.match_indices('.');
        dots.find_map(|(dot, _)| descend(json.get(&path[..dot])?, &path[dot + 1..]))
    })
}
