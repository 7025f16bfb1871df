//! `import nginx`, beside the real nginx.

use std::net::Ipv4Addr;

use fastrand::Rng;
use futures_util::future::join_all;
use tidegate_testkit::{Program, free_port};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpSocket,
};

use crate::support::{Backend, Folder, Server, soon, start_nginx};

/// nginx, and Tidegate's proxy on the import of the same file.
struct Pair {
    ports: [u16; 2],
    texts: String,
    _running: (Program, Server, Folder),
}

impl Pair {
    /// `LISTEN` in `http` stands for the address.
    async fn start(http: &str, app: &Backend) -> Self {
        let (folder, port) = (Folder::with(&[]), free_port());
        folder.write(
            "conf.d/site.conf",
            &http.replace("LISTEN", &format!("listen 127.0.0.1:{port}")),
        );
        let nginx = start_nginx(&folder, "", "include conf.d/*.conf;", port);
        let policy = folder.output("import nginx nginx.conf").await;
        let server = Server::proxying(&policy, &app.url, "--threads 1").await;
        let ports = [port, server.proxy.rsplit(':').next().unwrap().parse().unwrap()];
        Self { ports, texts: format!("{http}\n{policy}"), _running: (nginx, server, folder) }
    }
}

/// The status of a refusal, or 200 for anything else. `client` picks a loopback address to send from.
async fn verdict(port: u16, client: u8, head: &str) -> u16 {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((Ipv4Addr::new(127, 0, 0, client), 0).into()).unwrap();
    let mut stream = socket.connect((Ipv4Addr::LOCALHOST, port).into()).await.unwrap();
    stream
        .write_all(format!("{head}\nconnection: close\n\n").replace('\n', "\r\n").as_bytes())
        .await
        .unwrap();
    let mut answer = Vec::new();
    soon("an answer", stream.read_to_end(&mut answer)).await.unwrap();
    let status = str::from_utf8(&answer[9..12]).unwrap().parse().unwrap();
    if [429, 503].contains(&status) { status } else { 200 }
}

const KEYS: [&str; 8] = [
    "$binary_remote_addr",
    "$server_name",
    "$http_x_key",
    "$http_x_key$arg_id",
    "${remote_addr}_$cookie_s",
    "$outsider",
    "$writer",
    "$host$uri",
];

const MAPS: &str = r#"
geo $inside { default 0; 127.0.0.0/31 1; 127.0.0.2/31 1; 127.0.0.3 0; }
map $inside $outsider { 1 ""; default $binary_remote_addr; }
map $request_method $method_key { default ""; POST $binary_remote_addr; }
map $http_x_key $writer { default everyone; Free ""; "~^k\d" $http_x_key; "" $method_key; }
"#;

/// A zone has one burst, as the import says that it differs otherwise.
fn random_limits(random: &mut Rng, bursts: &[u8]) -> String {
    let mut zones: Vec<usize> = (0..bursts.len()).collect();
    random.shuffle(&mut zones);
    let each = zones[..random.usize(..3)].iter();
    each.map(|&zone| format!("limit_req zone=z{zone} burst={} nodelay; ", bursts[zone])).collect()
}

fn random_locations(random: &mut Rng, bursts: &[u8], within: &str, depth: usize) -> String {
    let mut heads: Vec<(&str, String)> = Vec::new();
    for _ in 0..random.usize(..[8, 4, 3, 1][depth]) {
        let path =
            format!("{within}{}", random.choice(["/", "/a", "/a/", "/A", "/a/b", "/b"]).unwrap())
                .replace("//", "/");
        let regex = random.choice([r"\.php$", "^/a/b", "b$", "/B"]).unwrap().to_owned();
        let head = match random.u8(..7) {
            0 => ("~", regex),
            1 => ("~*", regex),
            _ if within == "regex" => continue,
            2 => ("=", path),
            3 => ("^~", path),
            _ => ("", path),
        };
        if !heads.iter().any(|(_, other)| *other == head.1) {
            heads.push(head);
        }
    }
    let location = |(modifier, path): (&str, String)| {
        let nested = match modifier {
            "=" => String::new(),
            "~" | "~*" => random_locations(random, bursts, "regex", depth + 1),
            _ => random_locations(random, bursts, &path, depth + 1),
        };
        let answer = if random.u8(..8) == 0 { "return 204;" } else { "empty_gif;" };
        let space = if random.bool() { " " } else { "" };
        format!(
            "location {modifier}{space}{path} {{ {answer} {}\n{nested}}}\n",
            random_limits(random, bursts)
        )
    };
    heads.into_iter().map(location).collect()
}

fn random_config(random: &mut Rng) -> String {
    let bursts: Vec<u8> = (0..4).map(|_| random.u8(1..6)).collect();
    let mut http = MAPS.to_owned() + random.choice(["", "limit_req_status 429;"]).unwrap();
    for zone in 0..bursts.len() {
        http += &format!(
            "limit_req_zone {} zone=z{zone}:64k rate=1r/m;\n",
            random.choice(KEYS).unwrap()
        );
    }
    http += &random_limits(random, &bursts);
    let mut names = ["a.test", "*.a.test", "b.a.* other.test", r"~^b\d*\.", ".c.test"];
    random.shuffle(&mut names);
    let (servers, default) = (random.usize(1..5), random.usize(..5));
    for (nth, name) in names[..servers].iter().enumerate() {
        let (limits, locations) =
            (random_limits(random, &bursts), random_locations(random, &bursts, "", 0));
        let mark = if nth == default { "default_server" } else { "" };
        http += &format!("server {{ LISTEN {mark}; server_name {name}; {limits}\n{locations}}}\n");
    }
    http
}

fn random_request(random: &mut Rng) -> String {
    let segments =
        ["/a", "/a", "/A", "/b", "/b", "/B", "/", "/ab", "/x.php", "/%61", "/x/..", "/."];
    let path: String = (0..random.usize(1..5)).map(|_| random.choice(segments).unwrap()).collect();
    let mut pick = |choices: &[&'static str]| *random.choice(choices).unwrap();
    format!(
        "{} {path}{} HTTP/1.1\nhost: {}{}{}",
        pick(&["GET", "POST"]),
        pick(&["", "?id=1", "?id=2"]),
        pick(&[
            "a.test",
            "A.test:80",
            "b.a.test",
            "b.a.org",
            "b2.x",
            "c.test",
            "x.c.test",
            "unknown"
        ]),
        pick(&["", "\nx-key: k1", "\nx-key: kk", "\nx-key: FREE"]),
        pick(&["", "\ncookie: s=1"]),
    )
}

#[tokio::test]
async fn random_configs_admit_the_same_requests_as_in_nginx() {
    let (app, mut refused) = (Backend::start().await, 0);
    for seed in 0..40 {
        let random = &mut Rng::with_seed(seed);
        let pair = Pair::start(&random_config(random), &app).await;
        for _ in 0..120 {
            let (client, head) = (random.u8(1..5), random_request(random));
            let [theirs, ours] = pair.ports.map(|port| verdict(port, client, &head));
            let (theirs, ours) = tokio::join!(theirs, ours);
            assert_eq!(ours, theirs, "seed {seed}, from .{client}: {head}\n{}", pair.texts);
            refused += u32::from(theirs != 200);
        }
    }
    assert!((1_000..3_800).contains(&refused), "{refused}");
}

#[tokio::test]
async fn bursts_delays_connections_and_dry_runs_are_as_in_nginx() {
    let app = Backend::start().await;
    let http = format!(
        "limit_req_zone $binary_remote_addr zone=slow:64k rate=30r/m;
        limit_conn_zone $binary_remote_addr zone=open:64k;
        set_real_ip_from 127.0.0.9; real_ip_header X-Forwarded-For;
        server {{ LISTEN;
            location /plain {{ limit_req zone=slow; empty_gif; }}
            location /burst {{ limit_req zone=slow burst=1; empty_gif; }}
            location /delay {{ limit_req zone=slow burst=4 delay=3; empty_gif; }}
            location /nodelay {{ limit_req zone=slow burst=3 nodelay; empty_gif; }}
            location /dry {{ limit_req zone=slow; limit_req_dry_run on; empty_gif; }}
            location /held {{ limit_conn open 2; limit_conn_status 429; proxy_pass {}; }}
        }}",
        app.url
    );
    let pair = Pair::start(&http, &app).await;
    // How many pass at once, and how many after the two seconds that one more takes to drain.
    let cases = [
        ("plain", (1, 0)),
        ("burst", (1, 1)),
        ("delay", (4, 1)),
        ("nodelay", (4, 0)),
        ("dry", (8, 0)),
    ];
    let volley = async |port, (nth, (path, expected))| {
        let head = format!("GET /{path} HTTP/1.1\nhost: a\nx-forwarded-for: 192.0.2.{nth}");
        let start = std::time::Instant::now();
        let one = async |_| (verdict(port, 9, &head).await, start.elapsed().as_millis() >= 1_900);
        let answers = join_all((0..8).map(one)).await;
        let count = |waited| answers.iter().filter(|answer| **answer == (200, waited)).count();
        assert_eq!((count(false), count(true)), expected, "{path} on {port}: {}", pair.texts);
    };
    join_all(
        pair.ports
            .iter()
            .flat_map(|&port| cases.into_iter().enumerate().map(move |case| volley(port, case))),
    )
    .await;

    for port in pair.ports {
        let (before, held) =
            (app.requests(), |client| verdict(port, client, "GET /held HTTP/1.1\nhost: a"));
        let one_more = async {
            app.has_received(before + 3).await;
            let answer = held(1).await;
            app.release(3);
            answer
        };
        assert_eq!(tokio::join!(held(1), held(1), held(2), one_more), (200, 200, 200, 429));
    }
}

#[tokio::test]
async fn what_cannot_be_carried_over_is_named() {
    let zone = "limit_req_zone $binary_remote_addr zone=z:1m rate=1r/s;\n";
    for (config, code, words) in [
        (
            "limit_req_zone $ssl_client_s_dn zone=y:1m rate=1r/s; limit_req zone=y;",
            1,
            "needs $ssl_client_s_dn",
        ),
        ("location ~ ^/(?!a) { limit_req zone=z; }", 1, "a.conf:2: the location ^/(?!a)"),
        ("location @app { limit_req zone=z; }", 1, "the limits of @app"),
        ("limit_req zone=other;", 1, "the zone other is not defined"),
        ("limit_rate 1m;", 1, "limits bandwidth"),
        ("include gone/*.conf;", 1, "gone/*.conf, which is not there"),
        (
            "server { listen 81; limit_req zone=z; } server { listen 82; limit_req zone=z; }",
            1,
            "Use --port",
        ),
        ("location /a { limit_req zone=z; return 200; }", 0, "`return` answers before"),
        ("rewrite ^/b /a last; location /a { limit_req zone=z; }", 1, "that `rewrite` sends to /a"),
        (
            "location / { try_files $uri /i.php?$args; } location ~ \\.php$ { limit_req zone=z; }",
            1,
            "`try_files` sends to",
        ),
        ("index i.php; location ~ \\.php$ { limit_req zone=z; }", 1, "`index` sends to /i.php"),
        (
            "limit_req zone=z; location / { error_page 418 = @app; return 418; } location @app {}",
            1,
            "sends to @app",
        ),
        ("limit_req zone=z; location / { try_files $uri /i.php; }", 0, "name: z"),
        ("location /a { limit_req zone=z; rewrite ^ /b break; return 400; }", 0, "name: z"),
        ("limit_req zone=z; location ~ ^/(?!a) {}", 1, "only PCRE"),
        (
            "server { listen 10.0.0.1:80; limit_req zone=z; } server { listen 10.0.0.2; limit_req zone=z; }",
            1,
            "address or port",
        ),
        (
            "map $uri $k { default ''; } limit_req_zone $k zone=y:1m rate=1r/s; set $k 1; limit_req zone=y;",
            1,
            "which is set at",
        ),
        (
            "map $request_uri $k { ~s= 1; } limit_req_zone $k zone=y:1m rate=1r/s; limit_req zone=y;",
            1,
            "a test of the query",
        ),
        ("proxy_set_header A b\nlimit_req zone=z;", 2, "is a `;` missing?"),
        ("limit_req zone=z; access_by_lua_block { x = '}' .. [[{]] -- {\n}", 0, "name: z"),
        ("include a.conf;", 2, "go round in a circle"),
        ("limit_req zone=z\nlimit_req_status 429;", 2, "a.conf:2: `limit_req` takes only"),
        ("server {", 2, "ends before a `}`"),
        ("root 'a;", 2, "a.conf:2: this quote is never closed"),
    ] {
        let (exit, output) = Folder::with(&[("a.conf", &format!("{zone}{config}"))])
            .run("import nginx a.conf")
            .await;
        assert!(exit == code && output.contains(words), "{config}: {exit}\n{output}");
    }

    let redirected = "server { server_name www.a; return 301 /; } server { listen 443; server_name a; limit_req zone=z; }";
    let folder = Folder::with(&[]);
    std::fs::write(
        folder.path("a.conf"),
        [b"# caf\xe9\r\n", zone.as_bytes(), redirected.as_bytes()].concat(),
    )
    .unwrap();
    let policy = folder.output("import nginx a.conf").await;
    assert!(policy.contains("name: z") && !policy.contains("www.a"), "{policy}");

    let dump = format!(
        "nginx: syntax is ok\n# configuration file /no/nginx.conf:\nhttp {{ {zone} include sites/*; }}\n\n\
        # configuration file /no/sites/a:\nserver {{ listen 81; }} server {{ listen 82; limit_req zone=z burst=4 nodelay; }}\n"
    );
    let (exit, output) = Folder::with(&[("dump", &dump)]).run("import nginx dump --port 82").await;
    assert!(exit == 0 && output.contains("burst: 5") && !output.contains("--port"), "{output}");
}
