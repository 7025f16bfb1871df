//! Names in certificates, rotated secrets, Valkey's URLs, and addresses that stay silent.

use std::time::{Duration, Instant};

use serde_json::json;
use tidegate_testkit::{Cluster, Flavour, Redis, Resolver, Sentinels, free_port};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::{PATIENT, ask};
use crate::support::{Authority, Folder, Server, eventually};

/// Its policy says 200 only if Redis decided.
fn policy_folder() -> Folder {
    Folder::with(&[("policy.yaml", "limits: [{name: l, rate: 1000/s, on_store_error: deny}]")])
}

async fn assert_refused(folder: &Folder, environment: &str, flags: &str, words: &str) {
    let ports = "--listen 127.0.0.1:0 --grpc 127.0.0.1:0 --spoe 127.0.0.1:0 --admin 127.0.0.1:0";
    let (code, output) =
        folder.run(&format!("{environment} serve policy.yaml {ports} {flags}")).await;
    assert!(code == 2 && output.contains(words) && !output.contains("s3cret"), "{flags}: {output}");
}

/// Writes `NAME.pem` and `NAME.key`.
fn write_identity(folder: &Folder, name: &str, (certificate, key): (String, String)) {
    folder.write(&format!("{name}.pem"), &certificate);
    folder.write(&format!("{name}.key"), &key);
}

/// For a Redis that shows `NAME.pem` and trusts `ca.pem`.
fn tls_config(folder: &Folder, name: &str, port: u16) -> String {
    let folder = folder.path("").display().to_string();
    format!(
        "tls-port {port}\ntls-ca-cert-file {folder}ca.pem\ntls-cert-file {folder}{name}.pem\ntls-key-file {folder}{name}.key\n"
    )
}

/// Starts a server, which has to have reached Redis by the time it serves.
async fn start_connected(folder: Folder, environment: &str, flags: &str) -> Server {
    let arguments = format!("{environment} serve policy.yaml {PATIENT} {flags}");
    let server = Server::start(folder, &arguments).await;
    assert_eq!(ask(&server, json!({})).await.0, 200, "{flags}");
    server
}

async fn assert_reconnects(server: &Server, redis: &Redis) {
    redis.run::<()>("CLIENT KILL TYPE normal");
    eventually("a decision from Redis", async || ask(server, json!({})).await.0 == 200).await;
}

#[tokio::test]
async fn on_redis_a_cluster_node_may_be_certified_for_the_name_in_the_url() {
    let (files, authority, stranger) = (Folder::with(&[]), Authority::new(), Authority::new());
    files.write("ca.pem", &(authority.pem() + &stranger.pem()));
    write_identity(&files, "name", authority.issue_for("localhost"));
    write_identity(&files, "address", authority.issue_for("127.0.0.1"));
    write_identity(&files, "other-name", authority.issue_for("other.test"));
    write_identity(&files, "other-address", authority.issue_for("127.0.0.2"));
    write_identity(&files, "other-authority", stranger.issue_for("localhost"));
    let ports = [free_port(), free_port(), free_port()];
    let configs =
        [(ports[0], "name"), (ports[1], "address"), (ports[2], "name")].map(|(port, name)| {
            tls_config(&files, name, port) + "tls-cluster yes\ntls-auth-clients no"
        });
    let cluster = Cluster::start_with(Flavour::Redis7, configs);

    let folder = || {
        let folder = policy_folder();
        folder.write("ca.pem", &authority.pem());
        folder
    };
    let flags = format!("--redis rediss://localhost:{} --redis-ca ca.pem", ports[0]);
    start_connected(folder(), "", &flags).await;

    let by_address = flags.replace("localhost", "127.0.0.1");
    assert_refused(&folder(), "", &by_address, "invalid peer certificate").await;
    for wrong in ["other-name", "other-address", "other-authority"] {
        let path = files.path(wrong).display().to_string();
        cluster.nodes[2]
            .run::<()>(&format!("CONFIG SET tls-cert-file {path}.pem tls-key-file {path}.key"));
        let words = format!("127.0.0.1:{}: TLS: invalid peer certificate", ports[2]);
        assert_refused(&folder(), "", &flags, &words).await;
    }
}

#[tokio::test]
async fn on_redis_rotated_certificates_need_no_restart() {
    let (files, folder, port) = (Folder::with(&[]), policy_folder(), free_port());
    let rotate = |folder: &Folder| {
        let authority = Authority::new();
        for folder in [&files, folder] {
            folder.write("ca.pem", &authority.pem());
            write_identity(folder, "own", authority.issue());
        }
    };
    rotate(&folder);
    let mut redis = Redis::start_with(Flavour::Redis7, &tls_config(&files, "own", port));
    let flags = format!(
        "--redis rediss://127.0.0.1:{port} --redis-ca ca.pem --redis-cert own.pem --redis-key own.key"
    );
    let mut server = start_connected(folder, "", &flags).await;

    rotate(&server.folder);
    redis.restart();
    assert_reconnects(&server, &redis).await;

    // Half way through a rotation, the key does not fit the certificate, or a file is missing.
    server.folder.write("own.key", &Authority::new().issue().1);
    assert_reconnects(&server, &redis).await;
    server.logs("keeping the last").await;
    std::fs::remove_file(server.folder.path("ca.pem")).unwrap();
    assert_reconnects(&server, &redis).await;
}

#[tokio::test]
async fn on_redis_a_rotated_password_needs_no_restart() {
    // The default user serves the test, and may not decide anything.
    let users = "user default on nopass +@all -@scripting\nuser limiter on >s3cret-1 ~* +@all";
    let (redis, folder) = (Redis::start_with(Flavour::Redis7, users), policy_folder());
    folder.write("password", "\u{feff}s3cret-1\r\n");
    let flags = format!("--redis redis://limiter:@127.0.0.1:{}", redis.port);
    let mut server = start_connected(folder, "TIDEGATE_REDIS_PASSWORD_FILE=password", &flags).await;

    redis.run::<()>("ACL SETUSER limiter resetpass >s3cret-2");
    redis.run::<()>("CLIENT KILL USER limiter");
    server.logs("password is wrong").await;
    server.folder.write("password", "s3cret-2\n");
    assert_reconnects(&server, &redis).await;

    server.folder.write("password", "");
    assert_reconnects(&server, &redis).await;
    server.logs("keeping the last").await;
    std::fs::remove_file(server.folder.path("password")).unwrap();
    assert_reconnects(&server, &redis).await;
    assert!(!server.said.contains("s3cret"), "{}", server.said);
}

#[tokio::test]
async fn on_redis_a_bad_password_file_is_an_error_at_start() {
    let (redis, folder) =
        (Redis::start_with(Flavour::Redis7, "requirepass s3cret"), policy_folder());
    folder.write("right", "s3cret");
    folder.write("wrong", "s3cret \n");
    folder.write("empty", "\n");
    folder.write("huge", &"s3cret".repeat(20_000));
    std::fs::write(folder.path("binary"), b"s3cret\xff").unwrap();
    for (login, file, words) in [
        (":s3cret@", "right", "not both"),
        ("", "wrong", "password is wrong"),
        ("", "empty", "is empty"),
        ("", "huge", "too long"),
        ("", "binary", "UTF-8"),
        // This is the password itself, given in place of a file's name.
        ("", "s3cret", "cannot read the Redis password file"),
    ] {
        let flags =
            format!("--redis redis://{login}127.0.0.1:{} --redis-password-file {file}", redis.port);
        assert_refused(&folder, "", &flags, words).await;
    }
}

#[tokio::test]
async fn on_redis_the_password_file_is_not_for_sentinels() {
    let (sentinels, folder) = (Sentinels::start(), policy_folder());
    sentinels.primary.run::<()>("ACL SETUSER limiter on >s3cret ~* +@all");
    folder.write("password", "s3cret");
    let url = sentinels.url().replace("://", "://limiter:@");
    start_connected(folder, "", &format!("--redis {url} --redis-password-file password")).await;
    assert!(sentinels.primary.run::<String>("CLIENT LIST").contains("user=limiter"));
}

#[tokio::test]
async fn on_redis_valkey_urls_are_accepted() {
    let (files, authority, port) = (Folder::with(&[]), Authority::new(), free_port());
    files.write("ca.pem", &authority.pem());
    write_identity(&files, "own", authority.issue());
    let config = tls_config(&files, "own", port) + "tls-auth-clients no";
    let valkey = Redis::start_with(Flavour::Valkey, &config);
    let (cluster, sentinels) = (Cluster::start(Flavour::Valkey), Sentinels::start());
    for url in [
        valkey.url().replace("redis", "valkey"),
        format!("valkeys://127.0.0.1:{port} --redis-ca {}", files.path("ca.pem").display()),
        cluster.url().replace("redis", "valkey+cluster"),
        sentinels.url().replace("redis", "valkey"),
    ] {
        start_connected(policy_folder(), "", &format!("--redis {url}")).await;
    }
}

/// Listens on the first address of `redis.test`. The system accepts `backlog` connections or so
/// for it, and nothing answers them.
fn silent_listener(port: u16, backlog: u32) -> TcpListener {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 2], port).into()).unwrap();
    socket.listen(backlog).unwrap()
}

#[tokio::test]
async fn on_redis_an_address_that_accepts_nothing_does_not_hide_the_next() {
    let (redis, resolver) = (Redis::start(), Resolver::build());
    let listener = silent_listener(redis.port, 1);
    let mut backlog = Vec::new();
    let connect = || TcpStream::connect(listener.local_addr().unwrap());
    while let Ok(stream) = tokio::time::timeout(Duration::from_millis(300), connect()).await {
        backlog.push(stream.unwrap());
        assert!(backlog.len() < 16, "the backlog does not fill");
    }
    let flags = format!("--redis redis://redis.test:{}", redis.port);
    start_connected(policy_folder(), &resolver.variable(), &flags).await;
}

#[tokio::test]
async fn on_redis_an_address_that_never_answers_does_not_hide_the_next() {
    let (sentinels, resolver) = (Sentinels::start(), Resolver::build());
    let locked = Redis::start_with(Flavour::Redis7, "requirepass s3cret");
    let _silent = [&sentinels.primary, &sentinels.sentinel, &locked]
        .map(|redis| silent_listener(redis.port, 128));
    // A Sentinel refuses most commands, and that is an answer too.
    for url in [
        format!("redis://redis.test:{}", sentinels.primary.port),
        format!("redis+sentinel://redis.test:{}/main", sentinels.sentinel.port),
        format!("redis://:s3cret@redis.test:{}", locked.port),
    ] {
        start_connected(policy_folder(), &resolver.variable(), &format!("--redis {url}")).await;
    }

    let flags = format!("--redis redis://redis.test:{}", locked.port);
    assert_refused(&policy_folder(), &resolver.variable(), &flags, "needs a password").await;
}

#[tokio::test]
async fn on_redis_silent_seeds_and_sentinels_do_not_hold_up_the_others() {
    let (cluster, sentinels) = (Cluster::start(Flavour::Redis7), Sentinels::start());
    let silent: Vec<_> = (0..10).map(|_| silent_listener(0, 128)).collect();
    let seeds: String =
        silent.iter().map(|listener| format!("{},", listener.local_addr().unwrap())).collect();
    for url in [
        format!("redis+cluster://{seeds}127.0.0.1:{}", cluster.nodes[0].port),
        format!("redis+sentinel://{seeds}127.0.0.1:{}/main", sentinels.sentinel.port),
    ] {
        let start = Instant::now();
        start_connected(policy_folder(), "", &format!("--redis {url}")).await;
        // Waiting for each to time out would take ten seconds.
        assert!(start.elapsed() < Duration::from_secs(9), "{url}: {:?}", start.elapsed());
    }
}
