//! The admin token: the operator's own, or one made for this run.

use std::{io::Write, net::Ipv4Addr, path::PathBuf};

use anyhow::anyhow;
use sha2::{Digest, Sha256};

use crate::{
    frontends::api::Access,
    net::Address,
    server::{create_private, state_folder},
};

/// Where a server leaves the token that it made, for `tidegate admin` run by the same user.
pub(crate) fn token_file(address: &Address) -> anyhow::Result<PathBuf> {
    let name = match address {
        Address::Ip(address) => address.port().into(),
        Address::Unix(path) => {
            u64::from_be_bytes(Sha256::digest(path.as_os_str().as_encoded_bytes()).as_chunks().0[0])
        }
    };
    Ok(state_folder()?.join(format!("admin-{name}.token")))
}

pub(crate) struct AdminToken {
    pub(crate) access: Access,
    made: Option<String>,
    file: Option<PathBuf>,
}

impl AdminToken {
    pub(crate) fn new(given: Option<String>) -> anyhow::Result<Self> {
        let mut random = [0; 16];
        getrandom::fill(&mut random)
            .map_err(|error| anyhow!("cannot make an admin token: {error}"))?;
        let made = given.is_none().then(|| format!("{:032x}", u128::from_le_bytes(random)));
        Ok(Self {
            access: Access::new(given.as_deref().or(made.as_deref()), false)?,
            made,
            file: None,
        })
    }

    /// The dashboard's link. A token of the operator's own is never in it.
    pub(crate) fn publish(&mut self, address: Address, uses_tls: bool) -> String {
        let url = match address {
            Address::Ip(mut address) => {
                if address.ip().is_unspecified() {
                    address.set_ip(Ipv4Addr::LOCALHOST.into());
                }
                format!("http{}://{address}/", if uses_tls { "s" } else { "" })
            }
            Address::Unix(_) => address.to_string(),
        };
        let Some(token) = &self.made else { return url };
        // Without it, `tidegate admin` just has to be given the link.
        let write = |file: &PathBuf| {
            create_private(file).and_then(|mut file| file.write_all(token.as_bytes())).is_ok()
        };
        self.file = token_file(&address).ok().filter(write);
        // A fragment is sent to no server, and so reaches no access log.
        format!("{url}#token={token}")
    }
}

impl Drop for AdminToken {
    fn drop(&mut self) {
        // A server that started on the same port while this one drained has put its own token there.
        let is_own = |file: &PathBuf| std::fs::read_to_string(file).ok() == self.made;
        self.file.take().filter(is_own).map(std::fs::remove_file);
    }
}
