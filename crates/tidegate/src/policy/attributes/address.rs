//! Who the client is, behind proxies and CDNs.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use super::{Peer, Source};
use crate::RequestError;

/// Reads an address however it is spelt: with a port, in brackets, with a zone, or mapped.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    let ip = text.parse().ok().or_else(|| {
        let socket = text.parse::<SocketAddr>().ok().map(|socket| socket.ip());
        socket.or_else(|| text.trim_start_matches('[').split([']', '%']).next()?.parse().ok())
    });
    ip.map(|ip: IpAddr| ip.to_canonical())
}

/// Reads a CIDR range, or one address as a range of one.
pub(crate) fn parse_network(text: &str) -> Option<IpNet> {
    let Ok(network) = text.trim().parse::<IpNet>() else {
        return parse_address(text).filter(|_| !text.contains('/')).map(IpNet::from);
    };
    match (network.addr().to_canonical(), network) {
        (mapped @ IpAddr::V4(_), IpNet::V6(range)) if range.prefix_len() >= 96 => {
            IpNet::new(mapped, range.prefix_len() - 96).ok().map(|network| network.trunc())
        }
        _ => Some(network.trunc()),
    }
}

/// Ranges of addresses, each with a value.
#[derive(Clone, Debug)]
pub(crate) struct Networks<T = ()>(Option<Box<JointPrefixMap<IpNet, T>>>);

impl<T> Default for Networks<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Networks<T> {
    pub(crate) fn entry(&mut self, network: IpNet) -> &mut T
    where
        T: Default,
    {
        self.0.get_or_insert_with(|| Box::new(JointPrefixMap::new())).entry(network).or_default()
    }

    /// The value of the narrowest range that holds `ip`.
    pub(crate) fn find(&self, ip: IpAddr) -> Option<&T> {
        self.0.as_ref()?.get_lpm(&ip.into()).map(|(_, value)| value)
    }

    /// Visits the value of every range that holds `ip`.
    pub(crate) fn each_holding(&self, ip: IpAddr, visit: impl FnMut(&T)) {
        if let Some(map) = &self.0 {
            map.cover_values(&ip.into()).for_each(visit);
        }
    }

    pub(crate) fn ranges(&self) -> impl Iterator<Item = IpNet> {
        self.0.iter().flat_map(|map| map.keys())
    }
}

/// Whose word on the client's address is taken.
#[derive(Clone, Debug, Default)]
pub(crate) struct Trust {
    pub(crate) proxies: Networks,
    /// As an attribute name: `header.cf-connecting-ip`.
    pub(crate) client_ip_header: Option<String>,
}

impl Trust {
    pub(crate) fn trusts(&self, ip: IpAddr) -> bool {
        self.proxies.find(ip.to_canonical()).is_some()
    }

    pub(crate) fn client(&self, source: &impl Source) -> Result<Option<IpAddr>, RequestError> {
        let (mut client, mut gateway_entry_is_next) = match source.peer() {
            None => return Ok(None),
            Some(Peer::Unknown) => return Err(RequestError::NoPeer),
            Some(Peer::Client(ip)) => (ip.to_canonical(), false),
            Some(Peer::Gateway(ip)) => (ip.to_canonical(), true),
        };
        let reads_hops = self.client_ip_header.is_none();
        'lines: for line in source.values("header.x-forwarded-for").rev() {
            for entry in line.rsplit(',').filter(|entry| !entry.trim().is_empty()) {
                if std::mem::take(&mut gateway_entry_is_next) {
                    client = parse_address(entry)
                        .ok_or_else(|| RequestError::NotAnAddress("X-Forwarded-For".into()))?;
                    continue;
                }
                // An entry that is no address ends the walk at the hop that wrote it. Leaving `ip`
                // absent instead would let the request skip every limit keyed on it.
                let believed = reads_hops && self.trusts(client);
                match believed.then(|| parse_address(entry)).flatten() {
                    Some(earlier) => client = earlier,
                    None => break 'lines,
                }
            }
        }
        if let Some(header) = self.client_ip_header.as_ref().filter(|_| self.trusts(client)) {
            let line = source.values(header).next_back();
            client =
                line.and_then(|line| parse_address(line.rsplit(',').next()?)).unwrap_or(client);
        }
        Ok(Some(client))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_reads_the_same_however_it_is_spelt() {
        for (spelling, plain) in [
            (" 192.0.2.1 ", "192.0.2.1"),
            ("192.0.2.1:80", "192.0.2.1"),
            ("::ffff:192.0.2.1", "192.0.2.1"),
            ("[::FFFF:c000:201]:80", "192.0.2.1"),
            ("[2001:db8::1]", "2001:db8::1"),
            ("fe80::1%eth0", "fe80::1"),
        ] {
            assert_eq!(parse_address(spelling), plain.parse().ok(), "{spelling}");
        }
        for junk in ["", "unknown", "192.0.2", "192.0.2.1:port", "192.0.2.0/24"] {
            assert_eq!(parse_address(junk), None, "{junk}");
        }
    }

    #[test]
    fn a_range_drops_its_host_bits_and_its_mapping() {
        assert_eq!(parse_network("10.1.2.3/8"), "10.0.0.0/8".parse().ok());
        assert_eq!(parse_network("::ffff:10.0.0.0/104"), "10.0.0.0/8".parse().ok());
        assert_eq!(parse_network("10.0.0.1"), "10.0.0.1/32".parse().ok());
        assert_eq!(parse_network("10.0.0.0/33"), None);
    }
}
