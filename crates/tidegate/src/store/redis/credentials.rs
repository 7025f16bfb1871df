//! The password and the certificates, whose files may be replaced while the engine runs.

use std::{
    fs::File,
    io::Read,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::{task::spawn_blocking, time::timeout};

use super::{
    settings::{RedisError, RedisSettings},
    verify::NodeVerifier,
};
use crate::tls::{self, TlsError};

const READ_TIMEOUT: Duration = Duration::from_secs(1);
/// It leaves ample room for the signed tokens that cloud services take as passwords.
const MAX_PASSWORD_BYTES: usize = 64 * 1024;

/// Something that is read from files again each time it is used.
pub(super) struct Rotating<T> {
    read: Arc<dyn Fn() -> Result<T, RedisError> + Send + Sync>,
    last_good: Mutex<T>,
    /// Connections are retried several times a second, and one warning is enough.
    has_warned: AtomicBool,
}

impl<T: Clone + Send + 'static> Rotating<T> {
    fn new(
        read: impl Fn() -> Result<T, RedisError> + Send + Sync + 'static,
    ) -> Result<Self, RedisError> {
        Ok(Self { last_good: Mutex::new(read()?), read: Arc::new(read), has_warned: false.into() })
    }

    /// What the files hold now, or else what they last held that could be used.
    pub(super) async fn current(&self) -> T {
        // A slow disk must not hold up the decisions on other connections.
        let read = self.read.clone();
        let result = match timeout(READ_TIMEOUT, spawn_blocking(move || read())).await {
            Ok(Ok(result)) => result,
            _ => Err(RedisError("the files could not be read in time".into())),
        };
        match result {
            Ok(value) => {
                *self.last_good.lock() = value;
                self.has_warned.store(false, Relaxed);
            }
            Err(error) => {
                if !self.has_warned.swap(true, Relaxed) {
                    tracing::warn!("keeping the last good credentials for Redis: {error}");
                }
            }
        }
        self.last_good.lock().clone()
    }
}

/// `None` if there is no password file.
pub(super) fn password(settings: &RedisSettings) -> Result<Option<Rotating<String>>, RedisError> {
    let Some(path) = settings.login.password_file.clone() else { return Ok(None) };
    if settings.login.password.is_some() {
        return Err(RedisError(
            "give the Redis password in the URL or in a file, not both; a user alone is written as in redis://user:@host".into(),
        ));
    }
    Rotating::new(move || read_password(&path)).map(Some)
}

/// No error names the file, in case the password itself was given as its name.
fn read_password(path: &Path) -> Result<String, RedisError> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_PASSWORD_BYTES as u64 + 1).read_to_string(&mut text))
        .map_err(|error| RedisError(format!("cannot read the Redis password file: {error}")))?;
    if text.len() > MAX_PASSWORD_BYTES {
        return Err(RedisError("the Redis password file is too long".into()));
    }
    let password = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    if password.is_empty() {
        return Err(RedisError("the Redis password file is empty".into()));
    }
    Ok(password.to_owned())
}

/// `None` if the URL does not ask for TLS.
pub(super) fn tls_config(
    settings: &RedisSettings,
) -> Result<Option<Rotating<Arc<ClientConfig>>>, RedisError> {
    if !settings.uses_tls {
        if settings.authorities.is_some() || settings.identity.is_some() {
            return Err(RedisError("certificates for Redis need a rediss:// URL".into()));
        }
        return Ok(None);
    }
    let unusable = |error: TlsError| RedisError(error.to_string());
    // The system's authorities are many files, so they are read only once.
    let system = settings.authorities.is_none().then(|| tls::server_verifier(None));
    let system = system.transpose().map_err(unusable)?;
    let settings = settings.clone();
    let read = move || {
        let verifier = match &system {
            Some(system) => system.clone(),
            None => tls::server_verifier(settings.authorities.as_deref())?,
        };
        let identity =
            settings.identity.as_ref().map(|(certificate, key)| (&**certificate, &**key));
        tls::client_config_with(Arc::new(NodeVerifier::new(verifier, &settings)), identity)
    };
    Rotating::new(move || read().map(Arc::new).map_err(unusable)).map(Some)
}
