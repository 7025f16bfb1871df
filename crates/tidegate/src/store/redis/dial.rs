//! Opens one connection: TCP, TLS and the login. Nothing here retries.

use std::{net::SocketAddr, pin::Pin, sync::Arc, time::Duration};

use redis::{
    AsyncConnectionConfig, Cmd, ErrorKind, FromRedisValue, RedisConnectionInfo,
    aio::MultiplexedConnection, cmd,
};
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, lookup_host},
};
use tokio_rustls::TlsConnector;

use super::{
    credentials::{self, Rotating},
    race::first_success,
    settings::{Address, Login, RedisError, RedisSettings},
};

/// For connecting and the first exchange, which take several round trips.
const DIAL_TIMEOUT: Duration = Duration::from_secs(1);

/// Why a server could not be used.
#[derive(Clone, Debug)]
pub(super) struct ConnectionError {
    pub(super) text: String,
    /// Waiting will not help: someone has to change a setting.
    pub(super) is_misconfiguration: bool,
}

impl ConnectionError {
    pub(super) fn passing(text: impl ToString) -> Self {
        Self { text: text.to_string(), is_misconfiguration: false }
    }

    pub(super) fn lasting(text: impl ToString) -> Self {
        Self { text: text.to_string(), is_misconfiguration: true }
    }

    pub(super) fn at(self, address: &Address) -> Self {
        Self { text: format!("Redis at {address}: {}", self.text), ..self }
    }
}

impl From<redis::RedisError> for ConnectionError {
    fn from(error: redis::RedisError) -> Self {
        let text = error.to_string();
        match (error.kind(), error.code()) {
            _ if ["max number of clients", "BUSY", "is busy", "loading the dataset"]
                .iter()
                .any(|words| text.contains(words)) =>
            {
                Self::passing(text)
            }
            (ErrorKind::AuthenticationFailed, _) => Self::lasting("the user or password is wrong"),
            _ if text.contains("unknown command") => {
                Self::lasting("it runs no scripts; if it is a Sentinel, use redis+sentinel://")
            }
            _ if text.contains("CertificateRequired") => {
                Self::lasting("it wants a client certificate")
            }
            (_, Some("NOAUTH")) => {
                Self::lasting("it needs a password; put one in the URL or a password file")
            }
            (_, Some("NOPERM" | "DENIED" | "CROSSSLOT")) => Self::lasting(text),
            (ErrorKind::Parse, _) => Self::lasting("it does not answer as Redis does"),
            _ if text.contains("Error compiling script") => {
                Self::lasting("Redis 7 or later is needed")
            }
            _ if ["switch database", "ACL failure", "can't access", "can't run", "fatal alert"]
                .iter()
                .any(|words| text.contains(words)) =>
            {
                Self::lasting(text)
            }
            _ => Self::passing(text),
        }
    }
}

pub(super) struct Dialler {
    tls: Option<Rotating<Arc<ClientConfig>>>,
    password: Option<Rotating<String>>,
}

pub(super) struct Connection {
    pub(super) commands: MultiplexedConnection,
    /// Moves the bytes, and so must be polled. It ends when the connection closes.
    pub(super) traffic: Pin<Box<dyn Future<Output = ()> + Send>>,
}

impl Dialler {
    pub(super) fn new(settings: &RedisSettings) -> Result<Self, RedisError> {
        Ok(Self {
            tls: credentials::tls_config(settings)?,
            password: credentials::password(settings)?,
        })
    }

    /// Of a host's addresses, the first to answer is used.
    pub(super) async fn dial(
        &self,
        address: &Address,
        login: &Login,
    ) -> Result<Connection, ConnectionError> {
        let mut login = login.clone();
        if login.password_file.is_some()
            && let Some(password) = &self.password
        {
            login.password = Some(password.current().await);
        }
        let tls = match &self.tls {
            Some(config) => Some(TlsConnector::from(config.current().await)),
            None => None,
        };
        #[cfg(unix)]
        if let Some(path) = address.unix_path() {
            let stream = tokio::net::UnixStream::connect(path).await;
            return in_time(log_in(stream.map_err(ConnectionError::passing)?, &login)).await;
        }
        let sockets = resolve(address).await?;
        let attempt = async |socket| {
            let mut connection = in_time(open(socket, &address.0, tls.as_ref(), &login)).await?;
            // With nothing to choose between, the round trip is saved.
            if sockets.len() > 1 {
                connection.expect_answer().await?;
            }
            Ok(connection)
        };
        first_success(sockets.iter().map(|socket| attempt(*socket)).collect()).await
    }
}

async fn resolve(Address(host, port): &Address) -> Result<Vec<SocketAddr>, ConnectionError> {
    match tokio::time::timeout(DIAL_TIMEOUT, lookup_host((host.as_str(), *port))).await {
        Ok(sockets) => Ok(sockets.map_err(ConnectionError::passing)?.collect()),
        Err(_) => Err(ConnectionError::passing("its name was not resolved in time")),
    }
}

async fn open(
    socket: SocketAddr,
    host: &str,
    tls: Option<&TlsConnector>,
    login: &Login,
) -> Result<Connection, ConnectionError> {
    let stream = TcpStream::connect(socket).await.map_err(ConnectionError::passing)?;
    stream.set_nodelay(true).map_err(ConnectionError::passing)?;
    let Some(tls) = tls else { return log_in(stream, login).await };
    let name = ServerName::try_from(host.to_owned()).map_err(ConnectionError::lasting)?;
    let stream = tls.connect(name, stream).await.map_err(|error| ConnectionError {
        is_misconfiguration: error.kind() == std::io::ErrorKind::InvalidData,
        text: format!("TLS: {error}"),
    })?;
    log_in(stream, login).await
}

async fn log_in(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    login: &Login,
) -> Result<Connection, ConnectionError> {
    let mut info = RedisConnectionInfo::default().set_db(login.database).set_skip_set_lib_name();
    if let Some(user) = &login.user {
        info = info.set_username(user);
    }
    if let Some(password) = &login.password {
        info = info.set_password(password);
    }
    let config = AsyncConnectionConfig::new().set_response_timeout(None);
    let (commands, traffic) = MultiplexedConnection::new_with_config(&info, stream, config).await?;
    Ok(Connection { commands, traffic: Box::pin(traffic) })
}

impl Connection {
    /// The system accepts connections even for a server that has hung, so only an answer shows that
    /// one is there. A refusal, such as a Sentinel's, is an answer too.
    async fn expect_answer(&mut self) -> Result<(), ConnectionError> {
        let Err(error) = self.ask::<()>(&cmd("TIME")).await? else { return Ok(()) };
        // These refusals are of the connection itself, which Redis then closes.
        let is_closing = error.code() == Some("DENIED") || error.to_string().contains("max number");
        if error.code().is_none() || is_closing {
            return Err(error.into());
        }
        Ok(())
    }

    /// One command, outside the stream of decisions. The outer error is the connection's.
    pub(super) async fn ask<T: FromRedisValue>(
        &mut self,
        command: &Cmd,
    ) -> Result<redis::RedisResult<T>, ConnectionError> {
        in_time(async {
            let mut answer = std::pin::pin!(command.query_async(&mut self.commands));
            tokio::select! {
                biased;
                answer = &mut answer => Ok(answer),
                // Its last words may say why.
                () = &mut self.traffic => Err(answer.await.err().map_or(ConnectionError::passing("it closed the connection"), ConnectionError::from)),
            }
        })
        .await
    }
}

async fn in_time<T>(
    work: impl Future<Output = Result<T, ConnectionError>>,
) -> Result<T, ConnectionError> {
    tokio::time::timeout(DIAL_TIMEOUT, work).await.unwrap_or_else(|_| {
        Err(ConnectionError::passing(
            "it did not answer in time. It may be down or frozen, or may expect the other of redis:// and rediss://",
        ))
    })
}
