//! A real kube-apiserver and etcd, with no nodes.

use std::process::Stdio;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use tidegate_testkit::{Program, free_port, tool};
use tokio::{io::AsyncWriteExt, process::Command};

use crate::support::{Folder, Server, eventually, repository, soon};

pub(super) struct Cluster {
    api_server: Option<Program>,
    _etcd: Program,
    ports: [u16; 2],
    folder: Folder,
}

/// Runs one of the Kubernetes tools from the repository, with `arguments` split at spaces.
pub(super) async fn run_tool(
    home: &Folder,
    arguments: &str,
    input: &str,
) -> Result<String, String> {
    let mut words = arguments.split_whitespace();
    let mut command = Command::new(tool("kubernetes/bin").join(words.next().unwrap()));
    command
        .args(words)
        .env_clear()
        .env("HOME", home.path(""))
        .env("KUBECONFIG", home.path("admin.json"));
    command
        .current_dir(repository())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().expect("scripts/test installs it");
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let output = soon(arguments, child.wait_with_output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(text(output.stdout))
    } else {
        Err(text([output.stdout, output.stderr].concat()))
    }
}

fn program(folder: &Folder, arguments: &str, port: u16) -> Program {
    let mut words = arguments.split_whitespace();
    let mut command =
        std::process::Command::new(tool("kubernetes/bin").join(words.next().unwrap()));
    Program::start(
        command.args(words).env_clear().current_dir(folder.path("")).stderr(Stdio::null()),
        port,
    )
}

impl Cluster {
    pub(super) async fn start() -> Self {
        let key = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let folder = Folder::with(&[
            ("tokens.csv", "admin,admin,1,system:masters\n"),
            ("tls.crt", &key.cert.pem()),
            ("tls.key", &key.signing_key.serialize_pem()),
        ]);
        let [api, etcd, peer] = [(); 3].map(|()| free_port());
        let (url, peer) = (format!("http://127.0.0.1:{etcd}"), format!("http://127.0.0.1:{peer}"));
        let arguments = format!(
            "etcd --unsafe-no-fsync --listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peer} \
             --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
        );
        let mut cluster = Self {
            api_server: None,
            _etcd: program(&folder, &arguments, etcd),
            ports: [api, etcd],
            folder,
        };
        cluster.folder.write("admin.json", &cluster.kubeconfig("admin"));
        cluster.start_api_server().await;
        cluster
    }

    fn kubeconfig(&self, token: &str) -> String {
        let server = format!("https://127.0.0.1:{}", self.ports[0]);
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": self.folder.path("tls.crt")}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        config.to_string()
    }

    pub(super) async fn start_api_server(&mut self) {
        let [api, etcd] = self.ports;
        let arguments = format!(
            "kube-apiserver --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={api} \
             --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24 --etcd-servers=http://127.0.0.1:{etcd} \
             --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv --authorization-mode=RBAC \
             --service-account-issuer=test --service-account-key-file=tls.crt --service-account-signing-key-file=tls.key"
        );
        self.api_server = Some(program(&self.folder, &arguments, api));
        eventually("the API server", async || {
            self.try_run("kubectl get --raw /readyz", "").await.is_ok()
        })
        .await;
    }

    pub(super) fn stop_api_server(&mut self) {
        self.api_server = None;
    }

    pub(super) async fn try_run(&self, arguments: &str, input: &str) -> Result<String, String> {
        run_tool(&self.folder, arguments, input).await
    }

    pub(super) async fn run(&self, arguments: &str) -> String {
        self.try_run(arguments, "").await.unwrap_or_else(|output| panic!("{arguments}: {output}"))
    }

    pub(super) async fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.run(&format!("kubectl get {what} -o json")).await).unwrap()
    }

    pub(super) async fn add_namespace(&self, name: &str) {
        let labels = json!({"pod-security.kubernetes.io/warn": "restricted"});
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}});
        self.try_run("kubectl apply -f -", &namespace.to_string()).await.unwrap();
    }

    /// Returns the status, once the server has written one for this version.
    pub(super) async fn apply(&self, namespace: &str, name: &str, spec: &str) -> Value {
        let head = format!(
            "apiVersion: tidegate.dev/v1alpha1\nkind: RateLimitPolicy\nmetadata: {{name: {name}}}"
        );
        self.try_run(
            &format!("kubectl -n {namespace} apply -f -"),
            &format!("{head}\nspec: {spec}"),
        )
        .await
        .unwrap();
        self.status(namespace, name).await
    }

    pub(super) async fn status(&self, namespace: &str, name: &str) -> Value {
        let mut resource = Value::Null;
        eventually("a status", async || {
            let both = "jsonpath=[{.metadata.generation},{.status}]";
            resource = serde_json::from_str(
                &self.run(&format!("kubectl -n {namespace} get rlp {name} -o {both}")).await,
            )
            .unwrap_or_default();
            resource[1].is_object() && resource[1]["observedGeneration"] == resource[0]
        })
        .await;
        resource[1].take()
    }

    /// What a kubelet would make of a Deployment's first container, with its mounts in a folder and its ports on loopback.
    pub(super) async fn pod(&self, namespace: &str, deployment: &str) -> Pod {
        let spec =
            self.get(&format!("-n {namespace} deployment {deployment}")).await["spec"]["template"]
                ["spec"]
                .take();
        let (container, mut pod) = (&spec["containers"][0], Pod::default());
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let map = self
            .get(&format!(
                "-n {namespace} configmap {}",
                text(&spec["volumes"][0]["configMap"]["name"])
            ))
            .await;
        pod.policy = text(&map["data"]["policy.yaml"]);
        if let Some(account) = spec["serviceAccountName"].as_str() {
            pod.kubeconfig = self.kubeconfig(
                self.run(&format!("kubectl -n {namespace} create token {account}")).await.trim(),
            );
        }
        for variable in container["env"].as_array().into_iter().flatten() {
            let (name, source) = (text(&variable["name"]), &variable["valueFrom"]["secretKeyRef"]);
            let secret =
                self.get(&format!("-n {namespace} secret {}", text(&source["name"]))).await;
            let value = String::from_utf8(
                STANDARD.decode(text(&secret["data"][text(&source["key"])])).unwrap(),
            )
            .unwrap();
            pod.command += &format!("{name}={value} ");
        }
        let arguments: Vec<_> = container["args"].as_array().unwrap().iter().map(text).collect();
        let arguments =
            arguments.join(" ").replace("/etc/tidegate/", "").replace("/var/lib/tidegate/", "");
        pod.command +=
            &regex::Regex::new(r"\[::\]:\d+").unwrap().replace_all(&arguments, "127.0.0.1:0");
        pod
    }
}

#[derive(Default)]
pub(super) struct Pod {
    pub(super) policy: String,
    pub(super) command: String,
    kubeconfig: String,
}

impl Pod {
    pub(super) async fn start(&self) -> Server {
        let folder =
            Folder::with(&[("policy.yaml", &self.policy), ("kubeconfig", &self.kubeconfig)]);
        let mut server = Server::start(
            folder,
            &format!("KUBECONFIG=kubeconfig JWT_SECRET=secret {}", self.command),
        )
        .await;
        if let Some(token) =
            self.command.split(' ').find_map(|word| word.strip_prefix("TIDEGATE_TOKEN="))
        {
            assert_eq!(server.check("{}").await.0, 401);
            let headers = [("x-tidegate-token".parse().unwrap(), token.parse().unwrap())];
            server.client = crate::support::client()
                .default_headers(headers.into_iter().collect())
                .build()
                .unwrap();
        }
        server
    }
}
