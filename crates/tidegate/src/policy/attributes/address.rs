//! Addresses and ranges of them, however they are written.

use std::net::IpAddr;

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

/// Reads an address however it is spelt: with a port, in brackets, with a zone, or mapped.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    let bare = |text: &str| text.trim_start_matches('[').split([']', '%']).next()?.parse().ok();
    let without_port = |text: &str| {
        let (address, port) = text.rsplit_once(':')?;
        port.parse::<u16>().ok().and(bare(address))
    };
    let text = text.trim();
    let ip = text.parse().ok().or_else(|| bare(text)).or_else(|| without_port(text));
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
            ("2001:db8::1:46532", "2001:db8::1"),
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
