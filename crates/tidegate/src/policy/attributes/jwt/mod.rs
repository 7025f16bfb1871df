//! Claims from bearer tokens, once their signature, issuer, audience and times are checked.

mod cache;
mod claims;
mod keys;
mod token;

use std::{
    borrow::Cow,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use serde_json::Value as Json;
use smallvec::SmallVec;
use tidegate_core::Micros;

use crate::RequestError;
use cache::Cache;
pub(crate) use claims::Claims;
pub use keys::JwksError;
use keys::{Key, Published};
use token::Token;

/// Each token in a request costs a signature check. A request with more is refused, because ignoring
/// the rest would let a client hide its real token behind false ones.
const MAX_TOKENS: usize = 4;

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

    /// Replaces the keys. On an error the last good ones stay in force. A key that cannot be used is
    /// logged through `tracing`, once.
    pub fn set(&self, jwks: &str) -> Result<(), JwksError> {
        let reported = self.verifier.keys.load().published.clone();
        for problem in self.verifier.set_jwks(jwks)? {
            if !reported.unusable.contains(&problem) {
                tracing::warn!("in the JWKS, {problem}");
            }
        }
        Ok(())
    }

    /// Whether any keys have been set. Until then every token from this issuer is rejected.
    pub fn are_loaded(&self) -> bool {
        !self.verifier.keys.load().published.keys.is_empty()
    }

    /// Whether a token has named an unknown key since the last call, as after a rotation.
    pub fn take_unknown_key(&self) -> bool {
        self.verifier.saw_unknown_key.swap(false, Relaxed)
    }
}

pub(crate) struct Verifier {
    secrets: Vec<Key>,
    url: Option<String>,
    keys: ArcSwap<KeySet>,
    issuers: Vec<String>,
    audiences: Vec<String>,
    saw_unknown_key: AtomicBool,
}

/// The cache is replaced with the keys, so that withdrawing a key forgets its tokens.
#[derive(Default)]
struct KeySet {
    published: Arc<Published>,
    verified: Cache,
}

/// The claims of each valid token in a request.
pub(crate) type Verified = SmallVec<[Arc<Claims>; 1]>;

impl Verifier {
    pub(crate) fn new(
        secret: Option<&str>,
        url: Option<String>,
        issuers: Vec<String>,
        audiences: Vec<String>,
    ) -> Self {
        Self {
            secrets: secret.map(|secret| Key::from_secret(secret.as_bytes())).unwrap_or_default(),
            url,
            keys: ArcSwap::default(),
            issuers,
            audiences,
            saw_unknown_key: false.into(),
        }
    }

    pub(crate) fn remote_keys(&self) -> Option<RemoteKeys<'_>> {
        Some(RemoteKeys { url: self.url.as_deref()?, verifier: self })
    }

    /// Returns a sentence for each key that cannot be used.
    pub(crate) fn set_jwks(&self, jwks: &str) -> Result<Vec<String>, JwksError> {
        let published = Arc::new(Published::parse(jwks)?);
        self.publish(published.clone());
        Ok(published.unusable.clone())
    }

    /// Keeps the keys fetched for the policy that this one replaces.
    pub(crate) fn inherit(&self, old: &Self) {
        if self.url == old.url && self.remote_keys().is_some_and(|keys| !keys.are_loaded()) {
            self.publish(old.keys.load().published.clone());
        }
    }

    fn publish(&self, published: Arc<Published>) {
        self.keys.store(Arc::new(KeySet { published, verified: Cache::default() }));
    }

    /// Verifies every token in these header lines and parameters.
    pub(crate) fn verify_all(
        &self,
        lines: &[Cow<'_, str>],
        now: Micros,
    ) -> Result<Verified, RequestError> {
        let (keys, mut verified) = (self.keys.load(), Verified::new());
        for (nth, token) in lines.iter().flat_map(|line| Token::all_in(line)).enumerate() {
            if nth == MAX_TOKENS {
                return Err(RequestError::TooManyTokens);
            }
            let claims = keys.verified.get(token.text).or_else(|| self.verify(&token, &keys).ok());
            verified.extend(claims.filter(|claims| claims.is_valid_at(now)));
        }
        Ok(verified)
    }

    /// Why no token in these lines gives claims, for `explain`. `None` if one does.
    pub(crate) fn why_rejected(&self, lines: &[Cow<'_, str>], now: Micros) -> Option<&'static str> {
        let mut why = "it is not a JSON Web Token";
        for token in lines.iter().flat_map(|line| Token::all_in(line)).take(MAX_TOKENS) {
            why = match self.verify(&token, &self.keys.load()) {
                Ok(claims) if claims.is_valid_at(now) => return None,
                Ok(_) => "it has expired, or is not yet valid",
                Err(why) => why,
            };
        }
        Some(why)
    }

    /// Checks everything but the times, which are checked on every use.
    fn verify(&self, token: &Token<'_>, keys: &KeySet) -> Result<Arc<Claims>, &'static str> {
        let json = |part: Option<Vec<u8>>| {
            let json = part.and_then(|part| serde_json::from_slice::<Json>(&part).ok());
            json.ok_or("it is not a JSON Web Token")
        };
        let header = json(token.header())?;
        let (algorithm, id) = (header["alg"].as_str().unwrap_or_default(), header["kid"].as_str());
        if id.is_some() && keys.published.keys.iter().all(|key| key.id.as_deref() != id) {
            self.saw_unknown_key.store(true, Relaxed);
        }

        let suits = |key: &&Key| {
            key.is_for(algorithm) && (key.id.is_none() || id.is_none() || key.id.as_deref() == id)
        };
        let mut suitable = self.secrets.iter().chain(&keys.published.keys).filter(suits).peekable();
        suitable.peek().ok_or("no key fits its algorithm and `kid`")?;
        let key = suitable.find(|key| key.signed(token)).ok_or("its signature is wrong")?;

        let claims = Arc::new(Claims(json(token.payload())?));
        if !claims.is_from(&self.issuers) {
            return Err("its `iss` is not the policy's `issuer`");
        }
        if !claims.is_for(&self.audiences) {
            return Err("its `aud` is not the policy's `audience`");
        }
        // With text after it, one token has endless spellings, which would push all others out.
        let padded_length = token.signed_part().len() + 1 + key.signature_length().div_ceil(3) * 4;
        if token.text.len() <= padded_length {
            keys.verified.insert(token.text, claims.clone());
        }
        Ok(claims)
    }
}
