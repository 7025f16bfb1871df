//! A forged address or token gains nothing.

use std::time::Duration;

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
use serde_json::{Value, json};
use tidegate::{Engine, Request, RequestError, http::HttpRequest};

use crate::{START, engine, head};

/// The `ip` that a policy with these settings sees, found by which limit applies.
fn client(
    settings: &str,
    peer: &str,
    gateway: bool,
    headers: &[(&str, &str)],
) -> Result<String, RequestError> {
    let known = ["192.0.2.1", "192.0.2.2", "198.51.100.9", "10.0.0.1", "10.0.0.2"];
    let limits = known.map(|ip| format!("{{name: {ip}, match: {{ip: {ip}}}, rate: 1/s}}"));
    let (engine, _) = engine(&format!("{settings}\nlimits: [{}]", limits.join(", ")));
    let head = head("GET /", &[headers, &[("x-forwarded-uri", "/")]].concat());
    let from = if gateway { HttpRequest::from_gateway } else { HttpRequest::from_client };
    Ok(engine.check_http(&from(&head, peer.parse().unwrap()))?.limit().unwrap().to_owned())
}

const XFF: &str = "x-forwarded-for";
const TRUSTING: &str = "trusted_proxies: [10.0.0.0/8]";

#[test]
fn the_client_is_the_rightmost_address_that_is_not_trusted() {
    for (settings, peer, lines, expected) in [
        ("", "192.0.2.1", &["198.51.100.9"][..], "192.0.2.1"),
        (TRUSTING, "192.0.2.1", &["198.51.100.9, 10.0.0.1"], "192.0.2.1"),
        (TRUSTING, "10.0.0.1", &[], "10.0.0.1"),
        (TRUSTING, "::ffff:10.0.0.1", &["198.51.100.9, 192.0.2.1:4711"], "192.0.2.1"),
        (TRUSTING, "10.0.0.1", &["198.51.100.9", "192.0.2.1,", "10.0.0.2"], "192.0.2.1"),
        (TRUSTING, "10.0.0.1", &["junk, 192.0.2.1"], "192.0.2.1"),
        (TRUSTING, "10.0.0.1", &["198.51.100.9, unknown, 10.0.0.2"], "10.0.0.2"),
        (TRUSTING, "10.0.0.1", &["10.0.0.2"], "10.0.0.2"),
    ] {
        let headers: Vec<_> = lines.iter().map(|line| (XFF, *line)).collect();
        assert_eq!(client(settings, peer, false, &headers).unwrap(), expected, "{peer} {lines:?}");
    }
}

#[test]
fn at_forward_auth_the_gateways_own_entry_is_the_peer() {
    let seen = |settings, line| client(settings, "10.0.0.1", true, &[(XFF, line)]);
    assert_eq!(seen("", "198.51.100.9, 192.0.2.1").unwrap(), "192.0.2.1");
    assert_eq!(seen("", "198.51.100.9, 10.0.0.2").unwrap(), "10.0.0.2");
    assert_eq!(seen(TRUSTING, "198.51.100.9, 192.0.2.1, 10.0.0.2").unwrap(), "192.0.2.1");
    assert_eq!(
        seen("", "192.0.2.1, junk"),
        Err(RequestError::NotAnAddress("X-Forwarded-For".into()))
    );
}

#[test]
fn a_cdns_header_is_read_from_trusted_peers_only() {
    let settings = format!("{TRUSTING}\nclient_ip_header: CF-Connecting-IP");
    let headers = [("cf-connecting-ip", "192.0.2.2"), (XFF, "198.51.100.9")];
    assert_eq!(client(&settings, "10.0.0.1", false, &headers).unwrap(), "192.0.2.2");
    assert_eq!(client(&settings, "192.0.2.1", false, &headers).unwrap(), "192.0.2.1");
    assert_eq!(client(&settings, "10.0.0.1", false, &headers[1..]).unwrap(), "10.0.0.1");
    assert_eq!(client(&settings, "10.0.0.1", true, &headers).unwrap(), "198.51.100.9");
}

struct Issuer {
    key: EncodingKey,
    id: &'static str,
}

impl Issuer {
    fn new(id: &'static str) -> Self {
        let pair =
            EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &SystemRandom::new())
                .unwrap();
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

const JWT_POLICY: &str = "
jwt: {jwks: 'https://issuer.example/keys', issuer: us, audience: api}
limits:
  - {name: user, key: jwt.sub, rate: 100/s}
  - {name: admin, match: {jwt.realm.roles: admin, 'jwt.https://example.com/level': 3}, rate: 1/s}";

fn limits_for(engine: &Engine, token: &str) -> Vec<String> {
    let decision = engine
        .check(&Request::new().with("header.Authorization", format!("Bearer {token}")))
        .unwrap();
    decision.limits().map(|(name, _)| name.to_owned()).collect()
}

#[test]
fn only_a_verified_unexpired_token_gives_claims() {
    let (issuer, (engine, clock)) = (Issuer::new("one"), engine(JWT_POLICY));
    engine.policy().remote_keys().unwrap().set(&issuer.jwks()).unwrap();
    let good = issuer.token(json!({}));
    assert_eq!(limits_for(&engine, &good), ["user"]);
    let admin = json!({"realm": {"roles": ["dev", "admin"]}, "https://example.com/level": 3});
    assert_eq!(limits_for(&engine, &issuer.token(admin)), ["user", "admin"]);

    let part = |token: &str, nth| token.split('.').nth(nth).unwrap().to_owned();
    let other = issuer.token(json!({"sub": "bo"}));
    let public_key_as_secret = EncodingKey::from_secret(issuer.jwks().as_bytes()).unwrap();
    for (what, token) in [
        ("unsigned", format!("eyJhbGciOiJub25lIn0.{}.", part(&good, 1))),
        ("stripped", format!("{}.{}.", part(&good, 0), part(&good, 1))),
        ("edited", format!("{}.{}.{}", part(&good, 0), part(&other, 1), part(&good, 2))),
        ("another key", Issuer::new("one").token(json!({}))),
        (
            "confused",
            jsonwebtoken::encode(&Header::default(), &json!({"sub": "x"}), &public_key_as_secret)
                .unwrap(),
        ),
        ("expired", issuer.token(json!({"exp": START}))),
        ("unreadable expiry", issuer.token(json!({"exp": "soon"}))),
        ("early", issuer.token(json!({"nbf": START + 31}))),
        ("wrong issuer", issuer.token(json!({"iss": "them"}))),
        ("no issuer", issuer.token(json!({"iss": null}))),
        ("wrong audience", issuer.token(json!({"aud": "web"}))),
        ("no audience", issuer.token(json!({"aud": null}))),
        ("junk", "a.b.c".to_owned()),
    ] {
        assert_eq!(limits_for(&engine, &token), [""; 0], "{what}");
        let request = Request::new().with("header.authorization", format!("Bearer {token}"));
        assert!(engine.explain(&request).unwrap().ignored[0].contains("not believed"), "{what}");
    }

    clock.advance(Duration::from_secs(60));
    assert_eq!(limits_for(&engine, &good), [""; 0], "remembered, but expired since");
}

#[test]
fn the_last_good_keys_stay_and_withdrawn_ones_go() {
    let (old, new, (engine, _)) = (Issuer::new("old"), Issuer::new("new"), engine(JWT_POLICY));
    let (old_token, new_token) = (old.token(json!({})), new.token(json!({})));
    let set = |jwks: &str| engine.policy().remote_keys().unwrap().set(jwks);
    set(&old.jwks()).unwrap();
    assert!(set("<html>").is_err() && set(r#"{"keys": []}"#).is_err());
    engine.reload(JWT_POLICY.parse().unwrap()).unwrap();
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
    assert_eq!(
        limits_for(&Engine::new(policy).unwrap(), &issuer.token(json!({"exp": null}))),
        ["paid"]
    );
}
