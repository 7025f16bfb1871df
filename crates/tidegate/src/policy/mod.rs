//! The policy file: parsed, checked and compiled.

pub(crate) mod attributes;
mod builder;
mod client_page;
mod compile;
pub(crate) mod describe;
mod identity;
pub(crate) mod limit;
pub(crate) mod matching;
mod needs;
mod showing;
pub(crate) mod spec;

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use crate::document::{Document, LoadError};
#[cfg(feature = "jwt")]
pub use attributes::jwt::{JwksError, RemoteKeys};
use attributes::{
    Derivation,
    table::{HOW_TO_EMPTY, Table},
};
pub use builder::{Limit, PolicyBuilder};
// These are public for the sake of the `tidegate` command, and may change in any release.
#[doc(hidden)]
pub use {
    compile::resources::{Resource, ResourceReport},
    identity::LimitRecord,
    needs::{Input, Needs},
    spec::PolicySpec,
};

/// A checked policy, ready for an [`Engine`](crate::Engine). `Display` says it in plain words.
///
/// ```
/// let policy: tidegate::Policy = "limits: [{name: login, key: ip, rate: 5/min}]".parse()?;
/// assert!(policy.to_string().contains("Each ip gets 5 at once, refilled at 5/min."));
///
/// let typo = "limits: [{name: login, rat: 5/min}]".parse::<tidegate::Policy>().unwrap_err();
/// assert_eq!(typo.to_string(), "policy:1:24: unknown setting `rat` (did you mean `rate`?)");
/// # Ok::<(), tidegate::LoadError>(())
/// ```
#[derive(Clone)]
pub struct Policy {
    pub(crate) attributes: Arc<attributes::Attributes>,
    pub(crate) deny: Arc<matching::AnyOf>,
    pub(crate) allow: Arc<matching::AnyOf>,
    /// Those of the file, and then one for each of [`Self::DESCRIPTOR_PERIODS`].
    pub(crate) limits: Vec<Arc<limit::Limit>>,
    /// Whose descriptors may bring a limit of their own. `None`: every domain's.
    pub(crate) descriptor_limits: Option<Vec<String>>,
    /// Over the limits' `match`.
    pub(crate) index: matching::Index,
    positions: foldhash::HashMap<String, u32>,
    caller_attributes: Vec<String>,
    warnings: Vec<String>,
    /// Conditions in words that quote a credential, each with the same cut short.
    secret_wordings: Vec<(String, String)>,
    /// Each `{name}` in a path pattern that may hold a credential, with the namespace that wrote it.
    secret_captures: Vec<(Option<String>, attributes::Capture)>,
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    pub(crate) cors_origins: Vec<matching::Pattern>,
    /// The name of each header that the backend is sent, with the attribute that it holds.
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    pub(crate) backend_headers: Vec<(String, attributes::Read)>,
    /// `None` if it has no `namespaces`.
    owners: Option<Arc<attributes::owners::Owners>>,
    /// What it defines and does not read, but a resource may.
    unread: Arc<[attributes::Attribute]>,
    files: Vec<PathBuf>,
    version: u64,
}

impl Policy {
    /// The periods, in seconds, of the limit that a descriptor may bring.
    pub(crate) const DESCRIPTOR_PERIODS: [u64; 6] =
        [1, 60, 3_600, 86_400, 30 * 86_400, 365 * 86_400];

    pub(crate) fn written_limits(&self) -> &[Arc<limit::Limit>] {
        &self.limits[..self.limits.len() - Self::DESCRIPTOR_PERIODS.len()]
    }

    pub(crate) fn position_of(&self, name: &str) -> Result<&u32, crate::RequestError> {
        self.positions.get(name).ok_or_else(|| crate::RequestError::UnknownLimit(name.to_owned()))
    }

    /// To write a policy in code instead of in a file.
    pub fn builder() -> PolicyBuilder {
        PolicyBuilder::default()
    }

    /// Reads a YAML or JSON file, and the tables and keys that it names.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, LoadError> {
        Self::from_document(&Document::read(path.as_ref())?)
    }

    /// Reads a document that is a policy and nothing else.
    #[doc(hidden)]
    pub fn from_document(document: &Document) -> Result<Self, LoadError> {
        let spec = document.parse("limits: [{name: per-ip, key: ip, rate: 100/min}]")?;
        Self::compile(&spec, document)
    }

    /// Checks a policy that was parsed from somewhere within `document`.
    #[doc(hidden)]
    pub fn compile(spec: &PolicySpec, document: &Document) -> Result<Self, LoadError> {
        compile::compile(spec, document)
    }

    /// The JSON Schema of a policy file, for editors.
    pub fn json_schema() -> String {
        // Draft 7 is the newest that the common YAML language server reads in full.
        let generator = schemars::generate::SchemaSettings::draft07().into_generator();
        format!("{:#}", generator.into_root_schema_for::<PolicySpec>().as_value())
    }

    /// The limits' names, in the order of the file.
    pub fn limit_names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.written_limits().iter().map(|limit| limit.name.as_str())
    }

    /// Fails if a table that has rows in `old` has only its header here, so that a failed export is not reloaded.
    #[doc(hidden)]
    pub fn check_tables_against(&self, old: &Self) -> Result<(), LoadError> {
        for (name, _) in self.tables().filter(|(_, table)| table.lacks_rows) {
            if old.tables().any(|(old_name, table)| old_name == name && table.values().len() > 0) {
                let message = format!(
                    "the table of `{name}` has a header and no rows, where it had some ({HOW_TO_EMPTY})"
                );
                return Err(LoadError::unplaced(message, self.files.clone()));
            }
        }
        Ok(())
    }

    /// Each table, with the name of its attribute.
    fn tables(&self) -> impl Iterator<Item = (&str, &Table)> {
        let defined = self.attributes.list.iter().chain(&*self.unread);
        defined.filter_map(|attribute| match &attribute.derivation {
            Derivation::Defined { table, .. } => Some((&*attribute.name, table.as_deref()?)),
            _ => None,
        })
    }

    /// Things that are allowed but probably not meant, one line each.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The attributes it reads that no HTTP request has, so that only a caller can give them.
    #[doc(hidden)]
    pub fn caller_attributes(&self) -> &[String] {
        &self.caller_attributes
    }

    /// Whether some limit adapts to `cpu` or `memory`, and so wants [`Engine::report_own_machine`](crate::Engine::report_own_machine).
    #[doc(hidden)]
    pub fn watches_the_machine(&self) -> bool {
        let thresholds =
            self.limits.iter().filter_map(|limit| Some(limit.adapt.as_ref()?.thresholds));
        thresholds.into_iter().any(|thresholds| thresholds.cpu.or(thresholds.memory).is_some())
    }

    /// The response headers that its limits settle from, in lower case.
    #[doc(hidden)]
    pub fn cost_headers(&self) -> impl Iterator<Item = &str> {
        self.limits.iter().filter_map(|limit| limit.settle_from.as_deref())
    }

    /// Every file it was read from. Reload when one changes.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// A digest of those files' text.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// If it has `trusted_proxies`, the attribute in which they pass on their client's address.
    #[doc(hidden)]
    pub fn forwarding_header(&self) -> Option<&str> {
        let trust = &self.attributes.trust;
        trust.proxies.ranges().next()?;
        Some(trust.header())
    }

    /// Whether `ip` is in `trusted_proxies`.
    pub fn trusts_proxy(&self, ip: std::net::IpAddr) -> bool {
        self.attributes.trust.trusts(ip)
    }

    /// The keys to fetch, if `jwt.jwks` is a URL.
    #[cfg(feature = "jwt")]
    pub fn remote_keys(&self) -> Option<RemoteKeys<'_>> {
        self.attributes.verifier.as_ref()?.remote_keys()
    }
}

/// A request's path as limits match it: without its query, decoded, tidied and in lower case.
#[doc(hidden)]
pub fn normal_path(target: &str) -> String {
    attributes::value::Form::Path.normalise(target.into()).into_owned()
}

impl FromStr for Policy {
    type Err = LoadError;

    /// Files that it names are looked for in the working directory.
    fn from_str(text: &str) -> Result<Self, LoadError> {
        Self::from_document(&Document::new("policy", text))
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_list().entries(self.limit_names()).finish()
    }
}
