//! The keys that check signatures, from a shared secret or a JSON Web Key Set.

use aws_lc_rs::{
    hmac,
    signature::{self as algorithms, ParsedPublicKey, RsaPublicKeyComponents},
};
use serde_json::Value as Json;

use super::token::{Token, decode};

/// Why some text is not a usable JSON Web Key Set.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JwksError {
    /// It is not JSON with a list of `keys`.
    #[error("not a JSON Web Key Set: {0}")]
    Format(#[from] serde_json::Error),
    /// No key in it can check a signature. This says what is wrong with each.
    #[error("the key set has no usable signing key{}", .0.iter().map(|why| format!("; {why}")).collect::<String>())]
    NoKeys(Vec<String>),
}

/// One key, tied to one algorithm. A token cannot have a public key used as an HMAC secret, because
/// no such pair exists.
#[derive(Clone)]
pub(super) struct Key {
    pub(super) id: Option<String>,
    algorithm: &'static str,
    material: Material,
    signature_length: usize,
}

#[derive(Clone)]
enum Material {
    Secret(Box<hmac::Key>),
    Public(ParsedPublicKey),
}

/// What a JSON Web Key Set holds.
#[derive(Default)]
pub(super) struct Published {
    pub(super) keys: Vec<Key>,
    /// A sentence for each signing key that cannot be used.
    pub(super) unusable: Vec<String>,
}

impl Key {
    pub(super) fn from_secret(secret: &[u8]) -> Vec<Self> {
        let key = |(algorithm, hash): (_, hmac::Algorithm)| Self {
            id: None,
            algorithm,
            material: Material::Secret(Box::new(hmac::Key::new(hash, secret))),
            signature_length: hash.digest_algorithm().output_len(),
        };
        [("HS256", hmac::HMAC_SHA256), ("HS384", hmac::HMAC_SHA384), ("HS512", hmac::HMAC_SHA512)]
            .map(key)
            .into()
    }

    fn public(algorithm: &'static str, key: ParsedPublicKey, signature_length: usize) -> Self {
        Self { id: None, algorithm, material: Material::Public(key), signature_length }
    }

    pub(super) fn is_for(&self, algorithm: &str) -> bool {
        // RFC 9864 gives EdDSA on this curve a second name.
        self.algorithm == algorithm || self.algorithm == "EdDSA" && algorithm == "Ed25519"
    }

    pub(super) fn signature_length(&self) -> usize {
        self.signature_length
    }

    pub(super) fn signed(&self, token: &Token<'_>) -> bool {
        let Some(signature) = token.signature(self.signature_length) else { return false };
        match &self.material {
            Material::Secret(key) => hmac::verify(key, token.signed_part(), &signature).is_ok(),
            Material::Public(key) => key.verify_sig(token.signed_part(), &signature).is_ok(),
        }
    }
}

impl Published {
    /// One bad key does not cost us the others.
    pub(super) fn parse(jwks: &str) -> Result<Self, JwksError> {
        #[derive(serde::Deserialize)]
        struct Set {
            keys: Vec<Json>,
        }
        let set: Set = serde_json::from_str(jwks.trim_start_matches('\u{feff}'))?;
        let mut published = Self::default();
        for (number, jwk) in (1..).zip(&set.keys) {
            if jwk["use"] == "enc" {
                continue;
            }
            let id = jwk["kid"].as_str().map(str::to_owned);
            match keys_of(jwk) {
                Ok(keys) => {
                    published.keys.extend(keys.into_iter().map(|key| Key { id: id.clone(), ..key }))
                }
                Err(why) => {
                    let name = id.map_or(number.to_string(), |id| format!("{id:?}"));
                    published.unusable.push(format!("key {name} cannot be used: {why}"));
                }
            }
        }
        if published.keys.is_empty() {
            return Err(JwksError::NoKeys(published.unusable));
        }
        Ok(published)
    }
}

/// One key for each algorithm that the JWK may be used with.
fn keys_of(jwk: &Json) -> Result<Vec<Key>, String> {
    let mut keys = match jwk["kty"].as_str() {
        Some("RSA") => rsa_keys(jwk)?,
        Some("EC") => vec![elliptic_curve_key(jwk)?],
        Some("OKP") => vec![edwards_key(jwk)?],
        Some("oct") => Key::from_secret(&bytes(jwk, "k")?),
        _ => return Err(format!("`kty` is {}, and must be RSA, EC, OKP or oct", jwk["kty"])),
    };
    if let Some(algorithm) = jwk["alg"].as_str() {
        keys.retain(|key| key.is_for(algorithm));
        if keys.is_empty() {
            return Err(format!("`alg` is {algorithm:?}, which does not sign with such a key"));
        }
    }
    Ok(keys)
}

fn bytes(jwk: &Json, field: &str) -> Result<Vec<u8>, String> {
    match jwk[field].as_str().and_then(decode) {
        Some(bytes) if !bytes.is_empty() => Ok(bytes),
        _ => Err(format!("`{field}` is missing, or is not base64")),
    }
}

/// A big-endian number without leading zeros, which some issuers add as a sign byte.
fn number(jwk: &Json, field: &str) -> Result<Vec<u8>, String> {
    Ok(bytes(jwk, field)?.into_iter().skip_while(|byte| *byte == 0).collect())
}

fn rsa_keys(jwk: &Json) -> Result<Vec<Key>, String> {
    let components = RsaPublicKeyComponents { n: number(jwk, "n")?, e: number(jwk, "e")? };
    let length = components.n.len();
    if !(256..=1_024).contains(&length) {
        return Err(format!("it has {} bits, and must have from 2048 to 8192", length * 8));
    }
    let mut keys = Vec::new();
    for (name, parameters) in [
        ("RS256", &algorithms::RSA_PKCS1_2048_8192_SHA256),
        ("RS384", &algorithms::RSA_PKCS1_2048_8192_SHA384),
        ("RS512", &algorithms::RSA_PKCS1_2048_8192_SHA512),
        ("PS256", &algorithms::RSA_PSS_2048_8192_SHA256),
        ("PS384", &algorithms::RSA_PSS_2048_8192_SHA384),
        ("PS512", &algorithms::RSA_PSS_2048_8192_SHA512),
    ] {
        let key = components.to_parsed_public_key(parameters);
        keys.push(Key::public(name, key.map_err(|_| "`n` and `e` are not an RSA key")?, length));
    }
    Ok(keys)
}

fn elliptic_curve_key(jwk: &Json) -> Result<Key, String> {
    const UNCOMPRESSED: u8 = 4;
    let (name, algorithm, width) = match jwk["crv"].as_str() {
        Some("P-256") => ("ES256", &algorithms::ECDSA_P256_SHA256_FIXED, 32usize),
        Some("P-384") => ("ES384", &algorithms::ECDSA_P384_SHA384_FIXED, 48),
        Some("P-521") => ("ES512", &algorithms::ECDSA_P521_SHA512_FIXED, 66),
        _ => return Err(format!("`crv` is {}, and must be P-256, P-384 or P-521", jwk["crv"])),
    };
    let mut point = vec![UNCOMPRESSED];
    for coordinate in [number(jwk, "x")?, number(jwk, "y")?] {
        point.resize(point.len() + width.saturating_sub(coordinate.len()), 0);
        point.extend(coordinate);
    }
    let key = ParsedPublicKey::new(algorithm, point);
    Ok(Key::public(name, key.map_err(|_| "`x` and `y` are not on the curve")?, 2 * width))
}

fn edwards_key(jwk: &Json) -> Result<Key, String> {
    if jwk["crv"] != "Ed25519" {
        return Err(format!("`crv` is {}, and must be Ed25519", jwk["crv"]));
    }
    let key = ParsedPublicKey::new(&algorithms::ED25519, bytes(jwk, "x")?);
    Ok(Key::public("EdDSA", key.map_err(|_| "`x` is not an Ed25519 key")?, 64))
}
