//! The flags that say which Redis to use.

use std::path::PathBuf;

use tidegate::RedisSettings;

/// Each command declares `--redis` itself: only `serve` should pick it up from the environment.
#[derive(clap::Args)]
#[command(next_help_heading = "Redis")]
pub(super) struct RedisCredentialArgs {
    /// Read Redis's password from this file, again for each connection
    #[arg(long, env = "TIDEGATE_REDIS_PASSWORD_FILE", value_name = "FILE")]
    redis_password_file: Option<PathBuf>,
    /// Trust these PEM authorities for a rediss:// URL, instead of the system's
    #[arg(long, env = "TIDEGATE_REDIS_CA", value_name = "FILE")]
    redis_ca: Option<PathBuf>,
    /// Show Redis this PEM client certificate
    #[arg(long, env = "TIDEGATE_REDIS_CERT", value_name = "FILE", requires = "redis_key")]
    redis_cert: Option<PathBuf>,
    /// The PEM key of --redis-cert
    #[arg(long, env = "TIDEGATE_REDIS_KEY", value_name = "FILE", requires = "redis_cert")]
    redis_key: Option<PathBuf>,
}

impl RedisCredentialArgs {
    /// The URL is parsed here and not by clap, whose errors would repeat the password.
    pub(super) fn settings(&self, url: &str) -> anyhow::Result<RedisSettings> {
        let mut settings: RedisSettings = url.parse()?;
        if let Some(file) = &self.redis_password_file {
            settings = settings.password_file(file);
        }
        if let Some(authorities) = &self.redis_ca {
            settings = settings.authorities(authorities);
        }
        if let (Some(certificate), Some(key)) = (&self.redis_cert, &self.redis_key) {
            settings = settings.client_certificate(certificate, key);
        }
        Ok(settings)
    }
}
