//! Tokens at a running server: a secret from the environment, and keys from a URL.

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
use serde_json::json;

use crate::support::{Backend, Folder, Server, eventually, status};

const LIMITS: &str = "limits: [{name: user, key: jwt.sub, rate: 1000/s}]";

fn token(key: &EncodingKey, algorithm: Algorithm, id: &str) -> String {
    let mut header = Header::new(algorithm);
    header.kid = Some(id.to_owned());
    jsonwebtoken::encode(&header, &json!({"sub": "ann"}), key).unwrap()
}

async fn is_believed(server: &Server, token: &str) -> bool {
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
    assert!(is_believed(&server, &signed_with("right")).await);
    assert!(!is_believed(&server, &signed_with("wrong")).await);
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
    server.logs("no token is believed yet").await;
    assert_eq!(
        (status(server.get("/readyz")).await, status(server.get("/healthz")).await),
        (503, 200)
    );

    issuer.publish(&old.0);
    eventually("ready", async || status(server.get("/readyz")).await == 200).await;
    assert!(is_believed(&server, &old.1).await);

    issuer.publish("<h1>Down for maintenance</h1>");
    assert!(!is_believed(&server, &new.1).await);
    server.logs("the last good keys stay in force").await;
    assert!(is_believed(&server, &old.1).await);

    issuer.publish(&new.0);
    eventually("the rotation", async || is_believed(&server, &new.1).await).await;
    assert!(!is_believed(&server, &old.1).await);
}
