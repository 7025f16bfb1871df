//! Resources, the chart and the examples, against a real API server.

mod cluster;
mod istio;
mod packaging;

use serde_json::{Value, json};
use tidegate_testkit::Redis;

use crate::support::{ForwardProxy, Server, eventually, status};
use cluster::Cluster;

const CHART: &str = "deploy/helm/tidegate";

async fn ready(server: Server) -> Server {
    eventually("readiness", async || status(server.get("/readyz")).await == 200).await;
    server
}

/// The status, deciding limit and remainder for a request.
async fn ask(server: &Server, host: &str, path: &str, cost: u64) -> (u16, Value, Value) {
    let attributes = json!({"host": host, "path": path, "user": "ann"});
    let (status, mut decision) =
        server.check(json!({"attributes": attributes, "cost": cost})).await;
    (status, decision["limit"].take(), decision["remaining"].take())
}

fn message(status: &Value) -> &str {
    status["conditions"][0]["message"].as_str().unwrap()
}

#[tokio::test]
async fn resources_are_applied_edited_broken_and_deleted_through_an_outage() {
    let mut cluster = Cluster::start().await;
    for namespace in ["tidegate", "shop", "blog", "stray"] {
        cluster.add_namespace(namespace).await;
    }
    let values = "{watch: {allNamespaces: true}, policy: {namespaces: {shop: {hosts: shop.test}, blog: {hosts: blog.test}}}}";
    cluster
        .try_run(&format!("helm install tidegate {CHART} -n tidegate -f -"), values)
        .await
        .unwrap();
    let (mut pod, proxy) = (cluster.pod("tidegate", "tidegate").await, ForwardProxy::start().await);
    pod.command.insert_str(0, &format!("HTTPS_PROXY={} ", proxy.url));
    let mut server = ready(pod.start().await).await;
    assert!(proxy.tunnels() > 0);
    let account = "--as system:serviceaccount:tidegate:tidegate";
    for forbidden in ["get secrets", "list namespaces", "patch rlp", "delete rlp"] {
        assert!(
            cluster
                .try_run(&format!("kubectl auth can-i {forbidden} {account}"), "")
                .await
                .is_err(),
            "{forbidden}"
        );
    }

    let rate = |count| {
        format!(
            "{{limits: [{{name: daily, key: user, rate: {count}/365day, algorithm: sliding_log}}]}}"
        )
    };
    let daily = |status, remaining: u64| (status, json!("shop/api/daily"), json!(remaining));
    assert_eq!(message(&cluster.apply("shop", "api", &rate(3)).await), "In force");
    cluster.apply("blog", "api", &rate(9)).await;
    assert_eq!(ask(&server, "shop.test", "/", 2).await, daily(200, 1));
    assert_eq!(ask(&server, "blog.test", "/", 1).await, (200, json!("blog/api/daily"), json!(8)));
    cluster.apply("shop", "api", &rate(5)).await;
    assert_eq!(ask(&server, "shop.test", "/", 0).await, daily(200, 3));

    for (spec, words) in [
        (
            "{limits: [{name: daily, rate: 5/s, brust: 1}]}",
            "spec.limits[0].brust: unknown setting `brust` (did you mean `burst`?)",
        ),
        ("{limits: [{name: a, rate: 1/s}, {name: b, rate: '5'}]}", "spec.limits[1].rate: "),
        ("{limits: [{name: daily, rate: 5/s, match: []}]}", "`match` is empty"),
        ("{attributes: {a: {from: b, table: /etc/passwd}}, limits: []}", "cannot name a file"),
        (
            "{jwt: {jwks: 'http://127.0.0.1:1'}, limits: []}",
            "spec.jwt: a resource cannot set `jwt`",
        ),
        ("{deny: {account: 0123}}", "put it in quotes"),
        ("{deny: {host: blog.test}}", "spec.deny.host: this host is not the namespace's"),
    ] {
        let status = cluster.apply("shop", "api", spec).await;
        assert!(
            message(&status).contains(words)
                && message(&status).ends_with("Generation 2 stays in force"),
            "{status}"
        );
        assert_eq!(ask(&server, "shop.test", "/", 0).await, daily(200, 3));
    }
    let deep = format!("{{deny: {}{}}}", "[".repeat(200), "]".repeat(200));
    assert_eq!(cluster.apply("stray", "deep", &deep).await["limits"], 0);
    assert!(
        message(&cluster.apply("stray", "all", "{deny: {path: '/*'}}").await)
            .contains("owns no traffic")
    );
    let table = cluster.run("kubectl get ratelimitpolicies -A").await;
    let row =
        |words: &str| regex::Regex::new(&words.replace(' ', r"\s+")).unwrap().is_match(&table);
    assert!(
        row(r"blog api True 1 \w+ In force") && row(r"shop api False 1 \w+ spec.deny.host"),
        "{table}"
    );
    assert!(server.metrics().await.contains("tidegate_kubernetes_resources{accepted=\"false\"} 3"));

    cluster.stop_api_server();
    server.logs("cannot watch").await;
    assert_eq!(
        (ask(&server, "shop.test", "/", 1).await, status(server.get("/readyz")).await),
        (daily(200, 2), 200)
    );
    let mut newcomer = pod.start().await;
    newcomer.logs("cannot watch").await;
    assert_eq!(
        (status(newcomer.get("/readyz")).await, status(newcomer.get("/healthz")).await),
        (503, 200)
    );
    cluster.start_api_server().await;
    // It has never seen the good version, and has counters of its own.
    assert_eq!(ask(&ready(newcomer).await, "shop.test", "/", 0).await, daily(200, 5));

    assert_eq!(message(&cluster.apply("shop", "api", &rate(4)).await), "In force");
    assert_eq!(ask(&server, "shop.test", "/", 1).await, daily(200, 0));
    assert_eq!(ask(&server, "shop.test", "/", 1).await, daily(429, 0));
    cluster.run("kubectl -n shop delete rlp api").await;
    eventually("the deletion", async || ask(&server, "shop.test", "/", 1).await.0 == 200).await;
    assert_eq!(ask(&server, "blog.test", "/", 0).await.2, 8);

    server.folder.write("policy.yaml", "namespaces: {blog: {hosts: [blog.test, new.test]}}");
    eventually("the new host", async || ask(&server, "new.test", "/", 0).await.2 == 8).await;
}

#[tokio::test]
async fn replicas_of_one_namespace_share_its_limits_on_redis() {
    let (cluster, redis) = (Cluster::start().await, Redis::start());
    cluster.add_namespace("shop").await;
    cluster
        .run(&format!(
            "kubectl -n shop create secret generic redis --from-literal=url={}",
            redis.url()
        ))
        .await;
    let values = "-n shop --set replicas=2,redis.secretName=redis --set-file policy=deploy/compose/policy/policy.yaml";
    let rendered = cluster.run(&format!("helm template limits {CHART} {values}")).await;
    cluster
        .try_run(
            "kubectl apply --dry-run=server --validate=strict --warnings-as-errors -f -",
            &rendered,
        )
        .await
        .unwrap();
    cluster.run(&format!("helm install limits {CHART} {values}")).await;
    let pod = cluster.pod("shop", "limits-tidegate").await;
    cluster.run(&format!("helm upgrade limits {CHART} {values}")).await;
    assert_eq!(
        cluster.pod("shop", "limits-tidegate").await.command,
        pod.command,
        "an upgrade keeps the tokens"
    );

    let servers = [ready(pod.start().await).await, ready(pod.start().await).await];
    cluster.apply("shop", "api", "{limits: [{name: all, rate: 3/h}]}").await;
    for server in &servers {
        eventually("the limit", async || ask(server, "", "/", 0).await.1 == "shop/api/all").await;
    }
    assert_eq!(
        [ask(&servers[0], "", "/", 2).await.0, ask(&servers[1], "any.test", "/", 2).await.0],
        [200, 429]
    );

    cluster.run("kubectl -n shop apply --validate=strict --warnings-as-errors -f deploy/kubernetes/function.yaml").await;
    packaging::caps_the_function(cluster.pod("shop", "thumbnails").await).await;
}
