//! Which Redis to use, and how.

use std::{fmt, path::PathBuf, str::FromStr, time::Duration};

use percent_encoding::percent_decode_str;

/// Redis cannot be used as configured. An outage is not one of these: an engine starts without
/// Redis and joins when it can.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct RedisError(pub(super) String);

/// A host and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Address(pub(super) String, pub(super) u16);

impl Address {
    /// A Unix socket has its absolute path in place of a host.
    pub(super) fn unix_path(&self) -> Option<&str> {
        self.0.starts_with('/').then_some(&self.0)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = self.unix_path() {
            return write!(out, "unix:{path}");
        }
        write!(out, "{}:{}", self.0, self.1)
    }
}

#[derive(Clone, Default)]
pub(super) struct Login {
    pub(super) user: Option<String>,
    pub(super) password: Option<String>,
    pub(super) password_file: Option<PathBuf>,
    pub(super) database: i64,
}

/// The Redis that a fleet of engines shares. It is parsed from a URL:
///
/// | URL | Is |
/// |---|---|
/// | `redis://[[user]:password@]host[:port][/database]` | One server, or any node of a Cluster |
/// | `redis+cluster://[[user]:password@]host:port,host:port` | Several nodes of a Cluster |
/// | `redis+sentinel://[[user]:password@]host:port,host:port/name[/database]` | Sentinels, and the name they know the primary by. Their own login goes in `?sentinel_user=…&sentinel_password=…`. |
/// | `unix:PATH` | One server, on a Unix socket |
///
/// `rediss` in place of `redis` adds TLS. `valkey` and `valkeys` mean the same as those two.
///
/// ```
/// let settings: tidegate::RedisSettings = "rediss://:secret@cache.example:6380".parse()?;
/// let settings = settings.prefix("checkout").timeout(std::time::Duration::from_millis(50));
/// assert!(!format!("{settings:?}").contains("secret"));
/// # Ok::<(), tidegate::RedisError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct RedisSettings {
    pub(super) seeds: Vec<Address>,
    pub(super) login: Login,
    /// The primary's name, and the login for the Sentinels.
    pub(super) sentinel: Option<(String, Login)>,
    pub(super) uses_tls: bool,
    pub(super) authorities: Option<PathBuf>,
    pub(super) identity: Option<(PathBuf, PathBuf)>,
    pub(super) prefix: String,
    pub(super) timeout: Duration,
    pub(crate) caches_exhausted: bool,
}

impl RedisSettings {
    /// Starts every key, and so keeps fleets apart on one Redis. Default: `tidegate`.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// How long Redis may stay silent before `on_store_error` takes over. Default: 100 ms.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Takes the password from this file, which is read again for each connection. A byte order mark
    /// or a trailing line end is not part of it. The URL must then have no password, and names a
    /// user as in `redis://user:@host`. Sentinels keep their own login.
    pub fn password_file(mut self, file: impl Into<PathBuf>) -> Self {
        self.login.password_file = Some(file.into());
        self
    }

    /// Trusts the authorities in this PEM file instead of the system's. It is read again for each
    /// connection.
    pub fn authorities(mut self, pem_file: impl Into<PathBuf>) -> Self {
        self.authorities = Some(pem_file.into());
        self
    }

    /// Shows Redis this client certificate, from PEM files. They are read again for each
    /// connection.
    pub fn client_certificate(
        mut self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.identity = Some((certificate.into(), key.into()));
        self
    }

    /// Asks Redis even about a counter that was just seen exhausted. A flood then costs Redis in
    /// full, so this is for tests.
    pub fn always_ask(mut self) -> Self {
        self.caches_exhausted = false;
        self
    }
}

impl fmt::Debug for RedisSettings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("RedisSettings")
            .field("seeds", &self.seeds)
            .field("prefix", &self.prefix)
            .finish_non_exhaustive()
    }
}

impl FromStr for RedisSettings {
    type Err = RedisError;

    /// No error repeats any of the URL, which may hold a password.
    fn from_str(url: &str) -> Result<Self, RedisError> {
        let bad = |why: &str| RedisError(format!("the Redis URL {why}"));
        if let Some(path) = url.trim().strip_prefix("unix:") {
            let path = std::path::absolute(path).map_err(|_| bad("needs a path after unix:"))?;
            let seeds = vec![Address(path.to_string_lossy().into_owned(), 0)];
            return Ok(Self { seeds, .."redis://localhost".parse()? });
        }
        let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        let (transport, topology) = scheme.split_once(['+', '-']).unwrap_or((&scheme, ""));
        let uses_tls = matches!(transport, "rediss" | "valkeys");
        let is_plain = matches!(transport, "redis" | "valkey");
        if !(uses_tls || is_plain) || !matches!(topology, "" | "cluster" | "sentinel") {
            return Err(bad(
                "must start with redis://, rediss://, redis+cluster:// or redis+sentinel://, the same with valkey, or unix:",
            ));
        }
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let mut path = rest.split('/');
        let default_port = if topology == "sentinel" { 26_379 } else { 6_379 };
        let seeds =
            path.next().unwrap_or_default().split(',').map(|seed| address(seed, default_port));
        let seeds = seeds.collect::<Option<Vec<_>>>().ok_or_else(|| bad("needs a host and a port, as in redis://127.0.0.1:6379; percent-encode any ? in a password"))?;
        let mut path = path.filter(|segment| !segment.is_empty());

        let decoded = |text: &str| {
            Some(percent_decode_str(text).decode_utf8_lossy().into_owned())
                .filter(|text| !text.is_empty())
        };
        let mut sentinel = None;
        if topology == "sentinel" {
            let name = path.next().and_then(decoded).ok_or_else(|| {
                bad("needs the primary's name, as in redis+sentinel://host:26379/mymaster")
            })?;
            sentinel = Some((name, Login::default()));
        }
        for (name, value) in query
            .split('&')
            .filter(|field| !field.is_empty())
            .map(|field| field.split_once('=').unwrap_or((field, "")))
        {
            match (name, &mut sentinel) {
                ("sentinel_user", Some((_, login))) => login.user = decoded(value),
                ("sentinel_password", Some((_, login))) => login.password = decoded(value),
                _ => {
                    return Err(bad(
                        "takes no parameters but sentinel_user and sentinel_password, for Sentinel",
                    ));
                }
            }
        }
        let database =
            path.next().map_or(Ok(0), str::parse::<u16>).ok().filter(|_| path.next().is_none());
        let database =
            database.ok_or_else(|| bad("can end only in a database's number, such as /0"))?.into();
        // As in redis-cli, a lone word is the password.
        let (user, password) = credentials.split_once(':').unwrap_or(("", credentials));

        Ok(Self {
            seeds,
            login: Login {
                user: decoded(user),
                password: decoded(password),
                password_file: None,
                database,
            },
            sentinel,
            uses_tls,
            authorities: None,
            identity: None,
            prefix: "tidegate".to_owned(),
            timeout: Duration::from_millis(100),
            caches_exhausted: true,
        })
    }
}

fn address(text: &str, default_port: u16) -> Option<Address> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()?),
        None => (text, default_port),
    };
    let is_host = !host.is_empty()
        && !host.contains(char::is_whitespace)
        && (host.starts_with('[') || !host.contains(':'));
    is_host.then(|| Address(host.trim_matches(['[', ']']).to_owned(), port))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn described(url: &str) -> String {
        let RedisSettings { seeds, login, sentinel, uses_tls, .. } = url.parse().unwrap();
        let seeds: Vec<_> = seeds.iter().map(Address::to_string).collect();
        let sentinel = sentinel.map(|(name, login)| (name, login.password));
        format!(
            "{seeds:?} {:?} {:?} {} {sentinel:?} {uses_tls}",
            login.user, login.password, login.database
        )
    }

    #[test]
    fn urls_are_read_as_other_clients_write_them() {
        for (url, expected) in [
            ("redis://cache", r#"["cache:6379"] None None 0 None false"#),
            (
                "REDISS://ann:p%3F/s@s@[::1]:7/3",
                r#"["::1:7"] Some("ann") Some("p?/s@s") 3 None true"#,
            ),
            ("valkeys+cluster://a:1,b:2", r#"["a:1", "b:2"] None None 0 None true"#),
            ("valkeys+sentinel://a/main", r#"["a:26379"] None None 0 Some(("main", None)) true"#),
            ("redis+cluster://pw@a:1,b:2/", r#"["a:1", "b:2"] None Some("pw") 0 None false"#),
            (
                "redis+sentinel://:pw@a,b:2/main/1?sentinel_password=x",
                r#"["a:26379", "b:2"] None Some("pw") 1 Some(("main", Some("x"))) false"#,
            ),
        ] {
            assert_eq!(described(url), expected);
        }
    }

    #[test]
    fn a_bad_url_is_named_without_being_repeated() {
        for url in [
            "secret:6379",
            "http://secret",
            "redis://",
            "redis://secret:port",
            "redis://a/secret",
            "redis://a?secret=1",
            "redis+sentinel://secret",
        ] {
            let error = url.parse::<RedisSettings>().unwrap_err().to_string();
            assert!(
                error.starts_with("the Redis URL") && !error.contains("secret"),
                "{url}: {error}"
            );
        }
    }
}
