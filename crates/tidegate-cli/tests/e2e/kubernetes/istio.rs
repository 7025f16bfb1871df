//! The Istio example, with its patches made by hand to real Envoys: a gateway in front of a sidecar.

use std::fs::read_to_string;

use serde_json::{Value, json};
use tidegate_testkit::{Program, free_port};

use super::{CHART, cluster::Cluster, message, ready};
use crate::support::{Backend, Folder, client, eventually, repository};

fn envoy(folder: &Folder, file: &str, tidegate: &str, upstream: &str) -> (Program, String) {
    let resource: Value = serde_saphyr::from_str(
        &read_to_string(repository().join("deploy/istio").join(file)).unwrap(),
    )
    .unwrap();
    let filter = &resource["spec"]["configPatches"][0]["patch"]["value"];
    let mut host = json!({"name": "all", "domains": ["*"]});
    host["routes"] = json!([{"match": {"prefix": "/"}, "route": {"cluster": "upstream"}}]);
    let (port, typed) =
        (free_port(), |kind: &str| format!("type.googleapis.com/envoy.extensions.{kind}"));
    let address = |url: &str| json!({"socket_address": {"address": "127.0.0.1", "port_value": url.rsplit(':').next()}});
    let cluster = |name: &str, url| {
        let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": address(url)}}]}]);
        json!({"name": name, "load_assignment": {"cluster_name": name, "endpoints": endpoints}})
    };
    // The name that Istio gives the chart's Service, and what it makes of its `appProtocol`.
    let mut limiter = cluster("outbound|8081||tidegate.tidegate.svc.cluster.local", tidegate);
    limiter["http2_protocol_options"] = json!({});
    let manager = json!({
        "@type": typed("filters.network.http_connection_manager.v3.HttpConnectionManager"),
        "stat_prefix": "in",
        "use_remote_address": true,
        "route_config": {"virtual_hosts": [host]},
        "http_filters": [filter, {"name": "router", "typed_config": {"@type": typed("filters.http.router.v3.Router")}}],
    });
    let url = format!("http://127.0.0.1:{port}");
    let listener = json!({"address": address(&url), "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}]});
    let config = json!({"static_resources": {"listeners": [listener], "clusters": [limiter, cluster("upstream", upstream)]}});
    folder.write(file, &config.to_string());
    let mut command = Program::command("envoy");
    command.args("--concurrency 1 --disable-hot-restart -l critical -c".split(' '));
    (Program::start(command.arg(folder.path(file)), port), url)
}

#[tokio::test]
async fn the_filters_enforce_each_users_quota_in_envoy() {
    let (cluster, app, folder) =
        (Cluster::start().await, Backend::start().await, Folder::with(&[]));
    cluster.add_namespace("shop").await;
    let values =
        "-f deploy/istio/values.yaml --set policy.jwt.jwks=null,policy.jwt.secret_env=JWT_SECRET";
    cluster
        .run(&format!("helm install tidegate {CHART} -n tidegate --create-namespace {values}"))
        .await;
    let mut pod = cluster.pod("tidegate", "tidegate").await;
    pod.policy = pod
        .policy
        .lines()
        .filter(|line| !line.contains("jwks"))
        .map(|line| format!("{line}\n"))
        .collect();
    let server = ready(pod.start().await).await;
    cluster.run("kubectl apply -f deploy/istio/policy.yaml").await;
    assert_eq!(message(&cluster.status("shop", "quotas").await), "In force");

    let (_sidecar, inside) = envoy(&folder, "sidecar.yaml", &server.grpc, &app.url);
    let (_gateway, outside) = envoy(&folder, "ingress.yaml", &server.grpc, &inside);
    let client = client().build().unwrap();
    let send = async |method: &str, user: &str| {
        let claims =
            json!({"sub": user, "iss": "https://login.example.com", "exp": 4_000_000_000u64});
        let token = jsonwebtoken::encode(
            &Default::default(),
            &claims,
            &jsonwebtoken::EncodingKey::from_secret(b"secret").unwrap(),
        );
        let request = client
            .request(method.parse().unwrap(), format!("{outside}/orders"))
            .header("host", "shop.example.com");
        let response = request.bearer_auth(token.unwrap()).send().await.unwrap();
        let policies = response
            .headers()
            .get_all("ratelimit-policy")
            .iter()
            .map(|line| line.to_str().unwrap());
        (
            response.status().as_u16(),
            policies.collect::<String>(),
            response.headers().contains_key("retry-after"),
        )
    };
    eventually("both filters", async || {
        let (_, policies, _) = send("GET", "first").await;
        ["\"edge\"", "shop/quotas/per-user", "shop/quotas/per-service"]
            .iter()
            .all(|name| policies.contains(name))
    })
    .await;
    for _ in 0..5 {
        assert_eq!(send("POST", "ann").await.0, 200);
    }
    let (status, policies, says_when) = send("POST", "ann").await;
    assert!(
        status == 429 && says_when && policies.contains("orders-per-user"),
        "{status} {policies}"
    );
    assert_eq!([send("GET", "ann").await.0, send("POST", "bob").await.0], [200, 200]);
}
