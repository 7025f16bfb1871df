//! A token counts as its user's wherever a common verifier would accept it, and nowhere else.

use std::time::Duration;

use aws_lc_rs::{
    rand::SystemRandom,
    rsa::KeySize,
    signature::{self, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair},
};
use base64::{
    Engine as _,
    engine::general_purpose::{STANDARD, URL_SAFE, URL_SAFE_NO_PAD},
};
use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
use serde_json::{Value, json};
use tidegate::{Engine, Request, RequestError, http::HttpRequest};

use crate::{START, engine, head};

struct Issuer {
    key: EncodingKey,
    id: &'static str,
}

impl Issuer {
    fn new(id: &'static str) -> Self {
        let algorithm = &signature::ECDSA_P256_SHA256_FIXED_SIGNING;
        let pair = EcdsaKeyPair::generate_pkcs8(algorithm, &SystemRandom::new()).unwrap();
        Self { key: EncodingKey::from_ec_der(pair.as_ref()), id }
    }

    fn jwks(&self) -> String {
        let mut jwk = Jwk::from_encoding_key(&self.key, Algorithm::ES256).unwrap();
        jwk.common.key_id = Some(self.id.to_owned());
        json!({"keys": [{"kty": "future"}, jwk]}).to_string()
    }

    /// A good token, with `changes` made to its claims. Null removes one.
    fn token(&self, changes: Value) -> String {
        let mut claims =
            json!({"sub": "ann", "iss": "us", "aud": ["api", "web"], "exp": START + 60});
        let claims_map = claims.as_object_mut().unwrap();
        claims_map.extend(changes.as_object().unwrap().clone());
        claims_map.retain(|_, value| !value.is_null());
        let mut header = Header::new(Algorithm::ES256);
        header.kid = Some(self.id.to_owned());
        jsonwebtoken::encode(&header, &claims, &self.key).unwrap()
    }
}

const POLICY: &str = "
jwt: {jwks: 'https://issuer.example/keys', issuer: us, audience: api}
limits:
  - {name: user, key: jwt.sub, on_missing: skip, rate: 100/s}
  - {name: admin, match: {jwt.realm.roles: admin, 'jwt.https://example.com/level': 3}, rate: 1/s}
  - {name: writer, match: {jwt.scope: write}, rate: 9/s}";

fn trusting(jwks: &str, policy: &str) -> (Engine, tidegate::ManualClock) {
    let (engine, clock) = engine(policy);
    engine.policy().remote_keys().unwrap().set(jwks).unwrap();
    (engine, clock)
}

fn limits_for(engine: &Engine, token: &str) -> Vec<String> {
    let request = Request::new().with("header.Authorization", format!("Bearer {token}"));
    engine.check(&request).unwrap().limits().map(|(name, _)| name.to_owned()).collect()
}

#[test]
fn only_a_verified_unexpired_token_gives_claims() {
    let issuer = Issuer::new("one");
    let (engine, clock) = trusting(&issuer.jwks(), POLICY);
    let good = issuer.token(json!({}));
    assert_eq!(limits_for(&engine, &good), ["user"]);
    let admin = json!({"realm": {"roles": ["dev", "admin"]}, "https://example.com/level": 3});
    assert_eq!(limits_for(&engine, &issuer.token(admin)), ["user", "admin"]);

    let part = |token: &str, nth| token.split('.').nth(nth).unwrap().to_owned();
    let other = issuer.token(json!({"sub": "bo"}));
    let public_key_as_secret = EncodingKey::from_secret(issuer.jwks().as_bytes()).unwrap();
    let confused =
        jsonwebtoken::encode(&Header::default(), &json!({"sub": "x"}), &public_key_as_secret);
    for (what, token) in [
        ("unsigned", format!("eyJhbGciOiJub25lIn0.{}.", part(&good, 1))),
        ("stripped", format!("{}.{}.", part(&good, 0), part(&good, 1))),
        ("shortened", good[..good.len() - 2].to_owned()),
        ("edited", format!("{}.{}.{}", part(&good, 0), part(&other, 1), part(&good, 2))),
        ("another key", Issuer::new("one").token(json!({}))),
        ("confused", confused.unwrap()),
        ("expired", issuer.token(json!({"exp": START - 301}))),
        ("unreadable expiry", issuer.token(json!({"exp": "soon"}))),
        ("early", issuer.token(json!({"nbf": START + 301}))),
        ("wrong issuer", issuer.token(json!({"iss": "them"}))),
        ("no issuer", issuer.token(json!({"iss": null}))),
        ("wrong audience", issuer.token(json!({"aud": "web", "client_id": "api"}))),
        ("no audience", issuer.token(json!({"aud": null}))),
        ("wrong client", issuer.token(json!({"aud": null, "client_id": "web"}))),
        ("junk", "a.b.c".to_owned()),
    ] {
        assert_eq!(limits_for(&engine, &token), [""; 0], "{what}");
        let request = Request::new().with("header.authorization", format!("Bearer {token}"));
        assert!(engine.explain(&request).unwrap().ignored[0].contains("rejected"), "{what}");
    }

    clock.advance(Duration::from_secs(361));
    assert_eq!(limits_for(&engine, &good), [""; 0], "remembered, but expired since");
}

#[test]
fn no_spelling_of_a_token_escapes_its_users_limit() {
    let issuer = Issuer::new("one");
    let policy =
        "jwt: {jwks: 'https://issuer.example/keys'}\nlimits: [{name: l, key: jwt.sub, rate: 1/h}]";
    let (engine, _) = trusting(&issuer.jwks(), policy);
    let status = |target: &str, lines: &[String]| {
        let headers: Vec<_> = lines.iter().map(|line| ("authorization", line.as_str())).collect();
        let head = head(&format!("GET {target}"), &headers);
        let request = HttpRequest::from_client(&head, "192.0.2.1".parse().unwrap());
        engine.check_http(&request).map(|decision| decision.status())
    };
    let token = issuer.token(json!({}));
    assert_eq!(status("/", &[format!("Bearer {token}")]), Ok(200));

    let (signed, signature) = token.rsplit_once('.').unwrap();
    let (most, last) = token.split_at(token.len() - 1);
    let other_spare_bits = format!("{most}{}", char::from(last.as_bytes()[0] + 1));
    let standard_alphabet = STANDARD.encode(URL_SAFE_NO_PAD.decode(signature).unwrap());
    let someone_else = |name| issuer.token(json!({"sub": name}));
    let forged = Issuer::new("one").token(json!({}));
    for lines in [
        vec![format!("Bearer {token}==")],
        vec![format!("bEARER \t{token} ")],
        vec![format!("Bearer {other_spare_bits}")],
        vec![format!("Bearer {signed}.{standard_alphabet}")],
        vec![format!("Bearer {signed}.{}!{}", &signature[..9], &signature[9..])],
        vec![format!("xBearer \"{token}\";more")],
        vec![token.clone()],
        vec![format!("Bearer {}", issuer.token(json!({"exp": START - 5})))],
        vec![format!("Bearer {}", issuer.token(json!({"exp": START - 300})))],
        vec![format!("Bearer {}", issuer.token(json!({"nbf": START + 60})))],
        vec![format!("junk,Bearer {token}")],
        vec![format!("Bearer {forged}"), format!("Bearer {token}"), "Basic anVuaw==".into()],
        vec![format!("Bearer {}", someone_else("b")), format!("Bearer {token}"), someone_else("c")],
    ] {
        assert_eq!(status("/", &lines), Ok(429), "{lines:?}");
    }
    for lines in [vec![], vec!["junk".into()], vec![format!("Bearer {}", someone_else("d"))]] {
        assert_eq!(status(&format!("/?a=1&access_token={token}%3D"), &lines), Ok(429));
    }
    let hidden = [vec![format!("Bearer {forged}"); 4], vec![token]].concat();
    assert_eq!(status("/", &hidden), Err(RequestError::TooManyTokens));
}

#[test]
fn claims_are_read_as_issuers_write_them() {
    let issuer = Issuer::new("one");
    let (engine, _) = trusting(&issuer.jwks(), POLICY);
    let limits = |changes| limits_for(&engine, &issuer.token(changes));
    assert_eq!(limits(json!({"aud": null, "client_id": "api"})), ["user"]);
    assert_eq!(limits(json!({"aud": "https://api/"})), ["user"]);
    assert_eq!(limits(json!({"scope": "read write"})), ["user", "writer"]);
    assert_eq!(limits(json!({"scope": ["read", "write"]})), ["user", "writer"]);
    assert_eq!(limits(json!({"scope": "read rewrite"})), ["user"]);
}

#[test]
fn keys_are_read_as_issuers_publish_them() {
    let works = |jwk: Value, algorithm: &str, sign: &dyn Fn(&[u8]) -> Vec<u8>| {
        let parts = [json!({"alg": algorithm}), json!({"sub": "ann", "iss": "us", "aud": "api"})];
        let signed = parts.map(|part| URL_SAFE.encode(part.to_string())).join(".");
        let token = format!("{signed}.{}", URL_SAFE_NO_PAD.encode(sign(signed.as_bytes())));
        let (engine, _) = trusting(&json!({"keys": [jwk]}).to_string(), POLICY);
        assert_eq!(limits_for(&engine, &token), ["user"], "{jwk}");
    };

    let rsa = RsaKeyPair::generate(KeySize::Rsa2048).unwrap();
    let modulus = rsa.public_key().modulus().big_endian_without_leading_zero().to_vec();
    let with_sign_byte = [&[0], &modulus[..]].concat();
    for n in [
        URL_SAFE.encode(&modulus),
        STANDARD.encode(&modulus),
        URL_SAFE_NO_PAD.encode(with_sign_byte),
    ] {
        works(json!({"kty": "RSA", "n": n, "e": "AQAB"}), "RS256", &|message| {
            let (mut out, padding) = (vec![0; 256], &signature::RSA_PKCS1_SHA256);
            rsa.sign(padding, &SystemRandom::new(), message, &mut out).unwrap();
            out
        });
    }

    let edwards = Ed25519KeyPair::generate().unwrap();
    let x = URL_SAFE_NO_PAD.encode(edwards.public_key());
    for (in_key, in_token) in [("Ed25519", "EdDSA"), ("Ed25519", "Ed25519"), ("EdDSA", "Ed25519")] {
        let jwk = json!({"kty": "OKP", "crv": "Ed25519", "alg": in_key, "x": x});
        works(jwk, in_token, &|message| edwards.sign(message).as_ref().to_vec());
    }

    let curve = EcdsaKeyPair::generate(&signature::ECDSA_P521_SHA512_FIXED_SIGNING).unwrap();
    let (x, y) = curve.public_key().as_ref()[1..].split_at(66);
    let jwk =
        json!({"kty": "EC", "crv": "P-521", "x": URL_SAFE.encode(x), "y": URL_SAFE.encode(y)});
    works(jwk, "ES512", &|message| {
        curve.sign(&SystemRandom::new(), message).unwrap().as_ref().to_vec()
    });
}

#[test]
fn the_last_good_keys_stay_and_withdrawn_ones_go() {
    let (old, new) = (Issuer::new("old"), Issuer::new("new"));
    let (engine, _) = trusting(&old.jwks(), POLICY);
    let (old_token, new_token) = (old.token(json!({})), new.token(json!({})));
    let set = |jwks: &str| engine.policy().remote_keys().unwrap().set(jwks);
    assert!(set("<html>").is_err() && set(r#"{"keys": []}"#).is_err());
    engine.reload(POLICY.parse().unwrap()).unwrap();
    assert_eq!(limits_for(&engine, &old_token), ["user"]);

    assert!(!engine.policy().remote_keys().unwrap().take_unknown_key());
    assert_eq!(limits_for(&engine, &new_token), [""; 0]);
    assert!(engine.policy().remote_keys().unwrap().take_unknown_key());
    set(&new.jwks()).unwrap();
    assert_eq!(limits_for(&engine, &new_token), ["user"]);
    assert_eq!(limits_for(&engine, &old_token), [""; 0]);
}

#[test]
fn keys_and_tables_are_read_from_beside_the_policy() {
    let (issuer, folder) = (Issuer::new("one"), tempfile::tempdir().unwrap());
    let write = |name, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write("keys.json", &issuer.jwks());
    write("plans.csv", "sub,plan\nann,paid\n");
    write(
        "policy.yaml",
        "jwt: {jwks: keys.json}\nattributes: {plan: {from: jwt.sub, table: plans.csv}}\nlimits: [{name: paid, match: {plan: paid}, rate: 1/s}]",
    );
    let policy = tidegate::Policy::load(folder.path().join("policy.yaml")).unwrap();
    assert_eq!(policy.files().len(), 3);
    assert!(policy.warnings()[0].contains("key 1 cannot be used: `kty` is \"future\""));
    let token = issuer.token(json!({"exp": null}));
    assert_eq!(limits_for(&Engine::new(policy).unwrap(), &token), ["paid"]);
}

crate::stores::on_every_store!(
    only_a_verified_unexpired_token_gives_claims,
    no_spelling_of_a_token_escapes_its_users_limit,
    claims_are_read_as_issuers_write_them,
    keys_are_read_as_issuers_publish_them,
    the_last_good_keys_stay_and_withdrawn_ones_go,
    keys_and_tables_are_read_from_beside_the_policy,
);
