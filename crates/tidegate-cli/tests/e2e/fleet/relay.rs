//! Stands between a server and Redis, to delay answers or to act as a managed service does.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};

/// Given a command's words, the error to answer it with, if any.
pub(super) type Refusal = fn(&[Vec<u8>]) -> Option<&'static str>;

pub(super) struct Relay {
    pub(super) url: String,
    /// The answer to the next decision is held for this many milliseconds.
    pub(super) delay_once: Arc<AtomicU64>,
    /// Every answer is held for this many.
    pub(super) delay: Arc<AtomicU64>,
}

impl Relay {
    pub(super) async fn start(redis_port: u16, refusal: Refusal) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let relay = Self { url, delay_once: Arc::default(), delay: Arc::default() };
        let delays = [relay.delay_once.clone(), relay.delay.clone()];
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let redis = TcpStream::connect(("127.0.0.1", redis_port)).await.unwrap();
                [&client, &redis].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
                let ((from_client, to_client), (from_redis, to_redis)) =
                    (client.into_split(), redis.into_split());
                let hold = Arc::new(AtomicU64::new(0));
                tokio::spawn(pass_commands(
                    from_client,
                    to_redis,
                    refusal,
                    [delays[0].clone(), hold.clone()],
                ));
                tokio::spawn(pass_answers(from_redis, to_client, [hold, delays[1].clone()]));
            }
        });
        relay
    }
}

async fn read_length(from: &mut BufReader<OwnedReadHalf>) -> Option<usize> {
    let mut line = String::new();
    from.read_line(&mut line).await.ok()?;
    line.get(1..)?.trim().parse().ok()
}

async fn pass_commands(
    from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    refusal: Refusal,
    [delay_once, hold]: [Arc<AtomicU64>; 2],
) -> Option<()> {
    let mut from = BufReader::new(from);
    loop {
        let mut words = Vec::new();
        for _ in 0..read_length(&mut from).await? {
            let mut word = vec![0; read_length(&mut from).await? + 2];
            from.read_exact(&mut word).await.ok()?;
            word.truncate(word.len() - 2);
            words.push(word);
        }
        if words[0] == b"EVALSHA" {
            hold.fetch_add(delay_once.swap(0, SeqCst), SeqCst);
        }
        // Redis itself gives the error, which keeps the answers in order.
        if let Some(error) = refusal(&words) {
            let script = format!("return redis.error_reply('{error}')");
            words = ["EVAL", &script, "0"].map(|word| word.as_bytes().to_vec()).into();
        }
        let mut bytes = format!("*{}\r\n", words.len()).into_bytes();
        for word in words {
            bytes.extend([format!("${}\r\n", word.len()).as_bytes(), &word, b"\r\n"].concat());
        }
        to.write_all(&bytes).await.ok()?;
    }
}

async fn pass_answers(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    [hold, delay]: [Arc<AtomicU64>; 2],
) -> Option<()> {
    let mut bytes = Vec::with_capacity(1 << 16);
    while from.read_buf(&mut bytes).await.ok()? > 0 {
        if let millis @ 1.. = hold.swap(0, SeqCst) + delay.load(SeqCst) {
            tokio::time::sleep(std::time::Duration::from_millis(millis)).await;
        }
        to.write_all(&bytes).await.ok()?;
        bytes.clear();
    }
    None
}
