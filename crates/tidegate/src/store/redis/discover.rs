//! Finds out which server holds each tag: one server, a Sentinel's primary, or a Cluster's nodes.

use redis::{Value, cmd};

use super::{
    dial::{Connection, ConnectionError, Dialler},
    race::first_success,
    settings::{Address, RedisSettings},
};
use crate::store::fleet::Tag;

pub(super) struct Layout {
    /// By tag. `None` for a slot that no node serves.
    pub(super) owners: Vec<Option<Address>>,
    pub(super) is_cluster: bool,
}

impl Layout {
    fn single(address: Address) -> Self {
        Self { owners: vec![Some(address); Tag::COUNT], is_cluster: false }
    }
}

pub(super) struct Discovery<'a> {
    settings: &'a RedisSettings,
    dialler: &'a Dialler,
    /// The seeds, then any Cluster nodes learnt since, with the last to answer first.
    contacts: Vec<Address>,
    /// Kept, as Sentinels are asked every second.
    open: Option<Connection>,
}

impl<'a> Discovery<'a> {
    pub(super) fn new(settings: &'a RedisSettings, dialler: &'a Dialler) -> Self {
        Self { settings, dialler, contacts: settings.seeds.clone(), open: None }
    }

    /// A contact that is out of date may keep naming a server that is gone, so after error the next
    /// one is asked.
    pub(super) fn move_on(&mut self) {
        self.contacts.rotate_left(1);
        self.open = None;
    }

    pub(super) async fn layout(&mut self) -> Result<Layout, ConnectionError> {
        // The open connection is to the first contact.
        let mut open = self.open.take();
        let this = &*self;
        let attempts = this.contacts.iter().enumerate().map(|(index, contact)| {
            let open = open.take();
            async move {
                let answer = this.ask(contact, open).await.map_err(|error| error.at(contact))?;
                Ok((index, answer))
            }
        });
        let (index, (layout, open)) = first_success(attempts.collect()).await?;
        self.contacts.rotate_left(index);
        self.open = open;
        if layout.is_cluster {
            self.contacts.truncate(1);
            for known in layout.owners.iter().flatten().chain(&self.settings.seeds) {
                if !self.contacts.contains(known) {
                    self.contacts.push(known.clone());
                }
            }
        }
        Ok(layout)
    }

    /// Also returns the connection, if it is to a Sentinel.
    async fn ask(
        &self,
        contact: &Address,
        open: Option<Connection>,
    ) -> Result<(Layout, Option<Connection>), ConnectionError> {
        let Some((name, login)) = &self.settings.sentinel else {
            let layout =
                slots(self.dialler.dial(contact, &self.settings.login).await?, contact).await?;
            return match (layout.is_cluster, self.settings.seeds.len()) {
                // Nodes would settle on different ones, and each count alone.
                (false, 2..) => Err(ConnectionError::lasting(
                    "it is no Cluster node, so give one address only, or use redis+sentinel://",
                )),
                _ if layout.owners.iter().all(Option::is_none) => {
                    Err(ConnectionError::passing("it knows of no slots"))
                }
                _ => Ok((layout, None)),
            };
        };
        let mut sentinel = match open {
            Some(open) => open,
            None => self.dialler.dial(contact, login).await?,
        };
        let primary =
            sentinel.ask(cmd("SENTINEL").arg("get-master-addr-by-name").arg(name)).await?;
        let primary: Option<(String, u16)> = primary.map_err(|error| match error.code() {
            Some("NOAUTH") => ConnectionError::lasting(
                "this Sentinel needs a password; add ?sentinel_password=… to the URL",
            ),
            Some("ERR") if error.to_string().contains("unknown command") => {
                ConnectionError::lasting("this is no Sentinel; use redis://")
            }
            _ => error.into(),
        })?;
        let (host, port) = primary.ok_or_else(|| {
            ConnectionError::lasting(format!("this Sentinel knows no primary named `{name}`"))
        })?;
        Ok((Layout::single(Address(host, port)), Some(sentinel)))
    }
}

async fn slots(mut connection: Connection, contact: &Address) -> Result<Layout, ConnectionError> {
    let ranges: Vec<Vec<Value>> = match connection.ask(cmd("CLUSTER").arg("SLOTS")).await? {
        Ok(ranges) => ranges,
        // No Cluster, or a user that may not ask. If it is one after all, a MOVED will say so.
        Err(error)
            if matches!(error.code(), Some("ERR" | "NOPERM"))
                && !error.to_string().contains("max number") =>
        {
            return Ok(Layout::single(contact.clone()));
        }
        Err(error) => return Err(error.into()),
    };
    let owner = |tag: Tag| {
        ranges.iter().find_map(|range| {
            let [Value::Int(first), Value::Int(last), Value::Array(primary), ..] = &range[..]
            else {
                return None;
            };
            let [host, Value::Int(port), ..] = &primary[..] else { return None };
            let host: String = redis::from_redis_value_ref(host).unwrap_or_default();
            (*first..=*last)
                .contains(&tag.slot().into())
                .then(|| named_by(contact, &host, *port as u16))
        })
    };
    Ok(Layout { owners: Tag::all().map(owner).collect(), is_cluster: true })
}

/// A node that does not know its own name leaves it out, meaning the one it was reached by.
pub(super) fn named_by(contact: &Address, host: &str, port: u16) -> Address {
    Address(
        if host.is_empty() { contact.0.clone() } else { host.trim_matches(['[', ']']).to_owned() },
        port,
    )
}
