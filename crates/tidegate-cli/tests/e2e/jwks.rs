//! Tokens at a running server: a secret from the environment, and keys from a URL.

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
use serde_json::json;

use crate::support::{Authority, Backend, Folder, ForwardProxy, Server, eventually, status};

const LIMITS: &str = "limits: [{name: user, key: jwt.sub, on_missing: skip, rate: 1000/s}]";

fn token(key: &EncodingKey, algorithm: Algorithm, id: &str) -> String {
    let mut header = Header::new(algorithm);
    header.kid = Some(id.to_owned());
    jsonwebtoken::encode(&header, &json!({"sub": "ann"}), key).unwrap()
}

async fn is_accepted(server: &Server, token: &str) -> bool {
    let response =
        server.get("/v1/auth").header("x-forwarded-uri", "/").bearer_auth(token).send().await;
    response.unwrap().headers().contains_key("ratelimit")
}

#[tokio::test]
async fn a_secret_comes_from_the_environment() {
    let folder =
        Folder::with(&[("policy.yaml", &format!("jwt: {{secret_env: SECRET}}\n{LIMITS}"))]);
    let server = Server::start(folder, "SECRET=right serve policy.yaml").await;
    let signed_with = |secret: &str| {
        token(&EncodingKey::from_secret(secret.as_bytes()).unwrap(), Algorithm::HS256, "any")
    };
    assert!(is_accepted(&server, &signed_with("right")).await);
    assert!(!is_accepted(&server, &signed_with("wrong")).await);
}

#[tokio::test]
async fn keys_are_fetched_kept_through_a_failure_and_fetched_again_on_rotation() {
    let [old, new] = ["old", "new"].map(|id| {
        let pair =
            EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &SystemRandom::new());
        let key = EncodingKey::from_ec_der(pair.unwrap().as_ref());
        let mut jwk = Jwk::from_encoding_key(&key, Algorithm::ES256).unwrap();
        jwk.common.key_id = Some(id.to_owned());
        (json!({"keys": [jwk]}), token(&key, Algorithm::ES256, id))
    });
    let issuer = Backend::start().await;
    let mut server =
        Server::serving(&format!("jwt: {{jwks: '{}/document'}}\n{LIMITS}", issuer.url), "").await;
    server.logs("every token is rejected for now").await;
    assert_eq!(
        (status(server.get("/readyz")).await, status(server.get("/healthz")).await),
        (503, 200)
    );

    issuer.publish(&old.0);
    eventually("ready", async || status(server.get("/readyz")).await == 200).await;
    assert!(is_accepted(&server, &old.1).await);

    issuer.publish("<h1>Down for maintenance</h1>");
    assert!(!is_accepted(&server, &new.1).await);
    server.logs("the last good keys stay in force").await;
    assert!(is_accepted(&server, &old.1).await);

    issuer.publish(&new.0);
    eventually("the rotation", async || is_accepted(&server, &new.1).await).await;
    assert!(!is_accepted(&server, &old.1).await);
}

#[tokio::test]
async fn keys_are_fetched_through_https_proxy_and_an_unusable_one_is_reported() {
    let authority = Authority::new();
    let issuer = Backend::start_with(Some(authority.acceptor("http/1.1"))).await;
    issuer.publish(json!({"keys": [{"kty": "oct", "k": "c2VjcmV0"}, {"kty": "RSA", "kid": "old", "n": "AQAB", "e": "AQAB"}]}));
    let policy = format!("jwt: {{jwks: '{}/document'}}\n{LIMITS}", issuer.url);
    for (no_proxy, tunnels) in [("other.test", 1), ("127.0.0.1", 0)] {
        let proxy = ForwardProxy::start().await;
        let folder = Folder::with(&[("policy.yaml", &policy), ("ca.pem", &authority.pem())]);
        let variables =
            format!("SSL_CERT_FILE=ca.pem HTTPS_PROXY={} NO_PROXY={no_proxy}", proxy.url);
        let mut server = Server::start(folder, &format!("{variables} serve policy.yaml")).await;
        server.logs("key \"old\" cannot be used: it has 24 bits").await;
        assert_eq!((status(server.get("/readyz")).await, proxy.tunnels()), (200, tunnels));
    }
}
