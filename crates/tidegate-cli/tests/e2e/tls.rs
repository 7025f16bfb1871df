//! TLS on either side of the proxy, and client certificates at the decision port.

use serde_json::Value;

use crate::{
    proxy::GENEROUS,
    support::{Authority, Backend, Folder, Server, eventually, status},
};

fn folder_with_certificate(authority: &Authority) -> Folder {
    let (certificate, key) = authority.issue();
    Folder::with(&[
        ("policy.yaml", GENEROUS),
        ("ca.pem", &authority.pem()),
        ("cert.pem", &certificate),
        ("key.pem", &key),
    ])
}

#[tokio::test]
async fn the_proxy_speaks_tls_on_both_sides_and_agrees_on_a_protocol() {
    let authority = Authority::new();
    for (protocol, version) in [("h2", "HTTP/2.0"), ("http/1.1", "HTTP/1.1")] {
        let backend = Backend::start_with(Some(authority.acceptor(protocol))).await;
        let flags = "--proxy 127.0.0.1:0 --proxy-tls-cert cert.pem --proxy-tls-key key.pem --upstream-ca ca.pem --threads 1";
        let server = Server::start(
            folder_with_certificate(&authority),
            &format!("serve policy.yaml {flags} --upstream {}", backend.url),
        )
        .await;
        for (client, spoken) in
            [(authority.client(), "HTTP/2.0"), (authority.client().http1_only(), "HTTP/1.1")]
        {
            let response = client.build().unwrap().get(&server.proxy).send().await.unwrap();
            assert_eq!(format!("{:?}", response.version()), spoken);
            let received: Value = response.json().await.unwrap();
            assert_eq!(
                [&received["version"], &received["headers"]["x-forwarded-proto"]],
                [version, "https"]
            );
        }
        assert_eq!(backend.connections(), 1);
    }
}

#[tokio::test]
async fn a_backend_with_an_untrusted_certificate_gets_nothing() {
    let backend = Backend::start_with(Some(Authority::new().acceptor("h2"))).await;
    let arguments = format!(
        "serve policy.yaml --proxy 127.0.0.1:0 --upstream-ca ca.pem --upstream {}",
        backend.url
    );
    let server = Server::start(folder_with_certificate(&Authority::new()), &arguments).await;
    assert_eq!((status(server.through_proxy("/")).await, backend.requests()), (502, 0));
}

#[tokio::test]
async fn client_certificates_guard_decisions_and_a_renewed_certificate_is_picked_up() {
    let authority = Authority::new();
    let flags = "--listen 0.0.0.0:0 --tls-cert cert.pem --tls-key key.pem --tls-client-ca ca.pem";
    let server =
        Server::start(folder_with_certificate(&authority), &format!("serve policy.yaml {flags}"))
            .await;
    let showing = |issuer: &Authority| {
        let (certificate, key) = issuer.issue();
        authority
            .client()
            .identity(reqwest::Identity::from_pem((certificate + &key).as_bytes()).unwrap())
    };
    let check = |client: reqwest::ClientBuilder| {
        client.build().unwrap().post(format!("{}/v1/check", server.api)).body("{}")
    };
    let health = |authority: &Authority| {
        authority.client().build().unwrap().get(format!("{}/healthz", server.api))
    };

    assert_eq!(status(check(showing(&authority))).await, 200);
    assert_eq!(status(check(authority.client())).await, 401);
    assert!(check(showing(&Authority::new())).send().await.is_err());
    assert_eq!(status(health(&authority)).await, 200);

    let next = Authority::new();
    let (certificate, key) = next.issue();
    server.folder.write("cert.pem", &certificate);
    server.folder.write("key.pem", &key);
    eventually("the new certificate", async || health(&next).send().await.is_ok()).await;
}
