//! The flags of the admin port, which `serve` and `demo` share.

use std::{path::PathBuf, sync::Arc};

use super::read_token;
use crate::{
    frontends::admin::{Admin, AdminToken, Audit},
    json_lines::JsonLines,
    net::{Address, OptionalAddress, ServerTls},
    server::{Http, JournalFile, Server},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Metrics, dashboard and admin API")]
pub(super) struct AdminArgs {
    /// Where to serve them, or `off` [default: 127.0.0.1:8082]
    #[arg(long, env = "TIDEGATE_ADMIN", value_name = "ADDRESS")]
    admin: Option<OptionalAddress>,
    /// The token for the dashboard and the admin API [default: a new one, shown in a link]
    #[arg(long, env = "TIDEGATE_ADMIN_TOKEN", value_name = "TOKEN", hide_env_values = true)]
    admin_token: Option<String>,
    /// Read that token from a file
    #[arg(
        long,
        env = "TIDEGATE_ADMIN_TOKEN_FILE",
        value_name = "FILE",
        conflicts_with = "admin_token"
    )]
    admin_token_file: Option<PathBuf>,
    /// Where operators' actions are recorded: a file, stdout or stderr
    #[arg(long, env = "TIDEGATE_AUDIT_LOG", value_name = "FILE", default_value = "stderr")]
    audit_log: JsonLines,
}

impl AdminArgs {
    /// Returns the dashboard's link, and the token, which has to be kept while the server runs.
    pub(super) fn open(
        self,
        server: &mut Server,
        tls: Option<Arc<ServerTls>>,
        has_backend: bool,
        journal: Option<Arc<JournalFile>>,
    ) -> anyhow::Result<(Option<String>, AdminToken)> {
        let mut token =
            AdminToken::new(read_token(self.admin_token, self.admin_token_file.as_deref())?)?;
        let admin = Admin {
            engine: server.engine(),
            monitor: server.monitor(),
            access: token.access.clone(),
            audit: Arc::new(Audit::new(self.audit_log.checked("--audit-log")?)),
            has_backend,
            journal,
        };
        // On loopback a certificate would only be in the way.
        let is_exposed = self.admin.as_ref().is_some_and(OptionalAddress::is_exposed);
        let (tls, default) = (tls.filter(|_| is_exposed), Address::loopback(8082));
        let address =
            server.open_optional("--admin", (self.admin, default), tls.clone(), || {
                Http::new(admin.clone())
            })?;
        Ok((address.map(|address| token.publish(address, tls.is_some())), token))
    }
}
