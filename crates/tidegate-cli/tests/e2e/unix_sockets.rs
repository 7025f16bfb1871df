//! `unix:PATH`, wherever an address is.

use nix::sys::signal::Signal;
use tidegate_testkit::Redis;
use tokio::net::{TcpStream, UnixDatagram, UnixListener, UnixStream};

use crate::support::{Backend, Folder, Server, client, eventually, status};

/// Passes each connection on to a port.
fn relay(folder: &Folder, name: &str, url: &str) {
    let listener = UnixListener::bind(folder.path(name)).unwrap();
    let address = url.split_once("://").unwrap().1.trim_end_matches('/').to_owned();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = TcpStream::connect(&address).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
}

#[tokio::test]
async fn on_redis_every_port_can_be_a_unix_socket_also_after_a_crash() {
    const SERVE: &str = "serve policy.yaml --listen unix:api --grpc unix:grpc --spoe unix:spoe --admin unix:admin --reports unix:reports \
        --proxy unix:proxy --upstream unix:app --redis unix:redis --redis-timeout 10s";
    let folder =
        Folder::with(&[("policy.yaml", "limits: [{name: l, key: ip, concurrency: 1, hold: 1h}]")]);
    let (app, redis) = (Backend::start().await, Redis::start());
    relay(&folder, "app", &app.url);
    relay(&folder, "redis", &redis.url());
    let server = Server::start(folder, SERVE).await.restart(Signal::SIGKILL, SERVE).await;
    let path = |name| server.folder.path(name);
    let get = |socket, target: &str| {
        client().unix_socket(path(socket)).build().unwrap().get(format!("http://localhost{target}"))
    };

    let started = get("api", "/v1/start").header("x-forwarded-uri", "/").send().await.unwrap();
    assert_eq!(status(get("proxy", "/")).await, 429);
    let line =
        format!("ticket={} status=200", started.headers()["x-tidegate-ticket"].to_str().unwrap());
    UnixDatagram::unbound().unwrap().send_to(line.as_bytes(), path("reports")).await.unwrap();
    eventually("the report", async || status(get("proxy", "/")).await == 200).await;
    assert!(server.folder.output("admin status --url unix:admin").await.contains("l: 2 allowed"));
    for socket in ["grpc", "spoe"] {
        UnixStream::connect(path(socket)).await.unwrap();
    }

    let (code, said) = server.folder.run("serve policy.yaml --state off --listen unix:api").await;
    assert!(code == 2 && said.contains("cannot listen on unix:"), "{said}");
    let (code, _) =
        server.folder.run("serve policy.yaml --state off --listen unix:policy.yaml").await;
    assert!(code == 2 && path("policy.yaml").is_file());
}
