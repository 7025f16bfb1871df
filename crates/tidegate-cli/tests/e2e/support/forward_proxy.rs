//! What `HTTPS_PROXY` names: a proxy that takes CONNECT, here to loopback only.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

pub(crate) struct ForwardProxy {
    pub(crate) url: String,
    tunnels: Arc<AtomicUsize>,
}

impl ForwardProxy {
    pub(crate) async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let proxy = Self { url, tunnels: Arc::default() };
        let tunnels = proxy.tunnels.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tunnels.fetch_add(1, SeqCst);
                tokio::spawn(tunnel(BufReader::new(client)));
            }
        });
        proxy
    }

    pub(crate) fn tunnels(&self) -> usize {
        self.tunnels.load(SeqCst)
    }
}

async fn tunnel(mut client: BufReader<TcpStream>) -> std::io::Result<()> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
    let port = head.strip_prefix("CONNECT 127.0.0.1:").unwrap().split(' ').next().unwrap();
    let mut server = TcpStream::connect(format!("127.0.0.1:{port}")).await?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}
