//! Behind Envoy's own `jwt_authn`: whoever it lets in is counted as themselves.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jsonwebtoken::{EncodingKey, Header};
use serde_json::json;

use super::Gateway;
use crate::support::{Backend, Folder, Server, status};

const SECRET: &str = "0123456789abcdef0123456789abcdef";
const POLICY: &str = "
jwt: {secret_env: SECRET}
limits: [{name: user, match: {path: /limited}, key: jwt.sub, rate: 1/h}]
";

#[expect(clippy::disallowed_methods, reason = "Envoy reads the real clock")]
fn token(user: &str, issuer: &str, expires_in: i64) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64;
    let claims = json!({"sub": user, "iss": issuer, "exp": now + expires_in});
    let key = EncodingKey::from_secret(if issuer == "us" { SECRET } else { "theirs" }.as_bytes());
    jsonwebtoken::encode(&Header::default(), &claims, &key.unwrap()).unwrap()
}

#[tokio::test]
async fn no_token_that_passes_jwt_authn_escapes_its_limit_in_envoy() {
    let folder = Folder::with(&[("policy.yaml", POLICY)]);
    let server = Server::start(folder, &format!("SECRET={SECRET} serve policy.yaml")).await;
    let provider = |issuer, secret: &str| {
        let keys =
            json!({"keys": [{"kty": "oct", "alg": "HS256", "k": URL_SAFE_NO_PAD.encode(secret)}]});
        json!({"issuer": issuer, "forward": true, "local_jwks": {"inline_string": keys.to_string()}})
    };
    let filter = json!({"name": "envoy.filters.http.jwt_authn", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication",
        "providers": {"us": provider("us", SECRET), "them": provider("them", "theirs")},
        "rules": [{"match": {"prefix": "/"}, "requires": {"requires_any": {"requirements": [
            {"provider_name": "us"}, {"provider_name": "them"},
        ]}}}],
    }});
    let app = Backend::start().await;
    let gateway = Gateway::envoy_with("envoy.yaml", &[&server], &app.url, |config| {
        config.replace("http_filters:\n", &format!("http_filters:\n                  - {filter}\n"))
    });
    let ask = |target: String, lines: &[String]| {
        let request = gateway.request("GET", &target);
        status(lines.iter().fold(request, |request, line| request.header("authorization", line)))
    };

    let ann = token("ann", "us", 600);
    assert_eq!(ask("/open".into(), &[]).await, 401);
    assert_eq!(ask("/limited".into(), &[format!("Bearer {ann}")]).await, 200);
    for (query, lines) in [
        (String::new(), vec![format!("Bearer {ann}")]),
        (String::new(), vec![format!("Bearer {ann}=")]),
        (String::new(), vec![format!("Bearer {}", token("ann", "us", -5))]),
        (format!("?access_token={ann}"), vec![]),
        (format!("?access_token={ann}"), vec!["junk".into()]),
        (String::new(), vec!["junk".into(), format!("Bearer {ann}")]),
    ] {
        assert_eq!(ask(format!("/open{query}"), &lines).await, 200, "Envoy: {query} {lines:?}");
        assert_eq!(ask(format!("/limited{query}"), &lines).await, 429, "{query} {lines:?}");
    }

    // Envoy knows this issuer and Tidegate does not, so its users are counted by their address.
    for (user, expected) in [("bob", 200), ("cy", 429)] {
        let lines = [format!("Bearer {}", token(user, "them", 600))];
        assert_eq!(ask("/limited".into(), &lines).await, expected);
    }
}
