//! The chart, the definition, the sidecar and the Compose file.

use std::fs::read_to_string;

use serde_json::Value;
use tidegate_testkit::{Program, Redis};
use tokio::net::TcpListener;

use super::{
    CHART,
    cluster::{Pod, run_tool},
};
use crate::support::{Authority, Folder, Server, eventually, repository, status};

#[tokio::test]
async fn the_chart_is_sound_and_refuses_what_would_be_unsafe() {
    let folder = Folder::with(&[]);
    let committed =
        read_to_string(repository().join(CHART).join("crds/ratelimitpolicies.yaml")).unwrap();
    assert!(
        folder.output("schema --crd").await == committed,
        "run: cargo run -- schema --crd > {CHART}/crds/ratelimitpolicies.yaml"
    );
    let helm =
        async |arguments: &str| run_tool(&folder, &format!("helm {arguments} {CHART}"), "").await;
    for values in [
        "",
        "-f deploy/istio/values.yaml",
        "--set serviceMonitor.enabled=true,stateClaim=a,watch.enabled=false,policyConfigMap=b",
    ] {
        helm(&format!("lint --strict {values}")).await.unwrap();
    }
    assert!(
        helm("template --set serviceMonitor.enabled=true")
            .await
            .unwrap()
            .contains("kind: ServiceMonitor")
    );
    for (values, words) in [
        ("replicas=3", "multiply it by 3"),
        ("auth.trustNetwork=true,networkPolicy.enabled=false", "anyone's quota"),
        ("replicaCount=3", "replicaCount"),
    ] {
        assert!(
            helm(&format!("template --set {values}")).await.unwrap_err().contains(words),
            "{values}"
        );
    }
}

#[tokio::test]
async fn the_chart_listens_on_both_families_and_serves_a_tls_secret() {
    let folder = Folder::with(&[]);
    let values = "{tls: {secretName: cert}, watch: {enabled: false}, extraVolumes: [{name: ca, secret: {secretName: ca}}], extraVolumeMounts: [{name: ca, mountPath: /ca}]}";
    let command = format!("helm template {CHART} -s templates/deployment.yaml -f -");
    let rendered = run_tool(&folder, &command, values).await.unwrap();
    let pod =
        serde_saphyr::from_str::<Value>(&rendered).unwrap()["spec"]["template"]["spec"].take();
    let container = &pod["containers"][0];
    assert_eq!(container["readinessProbe"]["httpGet"]["scheme"], "HTTPS");
    assert_eq!(pod["volumes"][2]["secret"]["secretName"], "cert");
    for (nth, place) in [(2, "/etc/tidegate-tls"), (3, "/ca")] {
        let mount = &container["volumeMounts"][nth];
        assert_eq!(
            (&mount["name"], mount["mountPath"].as_str()),
            (&pod["volumes"][nth]["name"], Some(place))
        );
    }

    let authority = Authority::new();
    let (certificate, key) = authority.issue();
    let folder = Folder::with(&[
        ("policy.yaml", "limits: []"),
        ("tls.crt", &certificate),
        ("tls.key", &key),
    ]);
    let arguments = container["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
    let arguments = regex::Regex::new(r"/etc/[a-z-]+/|/var/lib/tidegate/|808\d")
        .unwrap()
        .replace_all(&arguments.collect::<Vec<_>>().join(" "), |found: &regex::Captures<'_>| {
            if found[0].starts_with('/') { "" } else { "0" }
        })
        .into_owned();
    let token = "0123456789abcdef";
    let server = Server::start(
        folder,
        &format!("TIDEGATE_TOKEN={token} TIDEGATE_ADMIN_TOKEN={token} {arguments}"),
    )
    .await;
    let client = authority.client().tls_danger_accept_invalid_hostnames(true).build().unwrap();
    for loopback in ["127.0.0.1", "[::1]"] {
        assert_eq!(status(client.get(server.api.replace("[::]", loopback) + "/readyz")).await, 200);
    }
}

/// With a function that never answers, four requests run, twenty wait, and the next is refused.
pub(super) async fn caps_the_function(mut pod: Pod) {
    let function = TcpListener::bind("127.0.0.1:0").await.unwrap();
    pod.command =
        pod.command.replace("127.0.0.1:3000", &function.local_addr().unwrap().to_string());
    let server = pod.start().await;
    let _calls: Vec<_> =
        (0..24).map(|_| tokio::spawn(server.through_proxy("/resize").send())).collect();
    eventually("a full queue", async || {
        let metrics = server.metrics().await;
        metrics.contains("in_flight{limit=\"running\"} 4")
            && metrics.contains("queue_depth{limit=\"running\"} 20")
    })
    .await;
    let refusal = server.through_proxy("/resize").send().await.unwrap();
    assert!(refusal.status() == 503 && refusal.headers().contains_key("retry-after"));
}

#[tokio::test]
async fn the_compose_file_is_valid_for_prometheus_and_its_command_starts_on_redis() {
    let place = repository().join("deploy/compose");
    let mut compose = Program::command("docker-compose");
    let output = compose
        .args(["config", "--format=json"])
        .env("TIDEGATE_TOKEN", "0123456789abcdef")
        .current_dir(&place)
        .output()
        .unwrap();
    let services = serde_json::from_slice::<Value>(&output.stdout).unwrap()["services"].take();
    let mounts = services
        .as_object()
        .unwrap()
        .values()
        .flat_map(|service| service["volumes"].as_array().unwrap());
    for mount in mounts.filter(|mount| mount["type"] == "bind") {
        assert!(std::fs::exists(mount["source"].as_str().unwrap()).unwrap(), "{mount}");
    }

    let files = ["prometheus.yaml", "../prometheus/alerts.yaml", "policy/policy.yaml"];
    let texts = files.map(|file| read_to_string(place.join(file)).unwrap());
    let folder = Folder::with(&[
        ("prometheus.yaml", &texts[0]),
        ("alerts.yaml", &texts[1]),
        ("policy.yaml", &texts[2]),
    ]);
    let checked = Program::command("promtool")
        .args(["check", "config"])
        .arg(folder.path("prometheus.yaml"))
        .output()
        .unwrap();
    assert!(checked.status.success(), "{checked:?}");

    let (dockerfile, redis) =
        (read_to_string(repository().join("Dockerfile")).unwrap(), Redis::start());
    let command: Vec<String> =
        serde_json::from_str(dockerfile.split_once("\nCMD ").unwrap().1).unwrap();
    let command = regex::Regex::new(r"\[::\]:\d+")
        .unwrap()
        .replace_all(&command.join(" "), "127.0.0.1:0")
        .replace("/etc/tidegate/", "");
    let variables = services["tidegate"]["environment"].as_object().unwrap().iter();
    let variables: String =
        variables.map(|(name, value)| format!("{name}={} ", value.as_str().unwrap())).collect();
    let server =
        Server::start(folder, &(variables.replace("redis://redis:6379", &redis.url()) + &command))
            .await;
    assert_eq!(status(server.post("/v1/check", "{}").bearer_auth("0123456789abcdef")).await, 200);
}
