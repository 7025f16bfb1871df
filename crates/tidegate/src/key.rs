//! What a counter can be keyed by.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use smallvec::SmallVec;

/// One subscriber is usually handed a whole /64, and could dodge a limit on single addresses.
pub(crate) const DEFAULT_IPV6_PREFIX: u8 = 64;

/// Something a [`Limiter`](crate::Limiter) keeps a counter for: text, bytes, an integer, an
/// address, `()` for one shared counter, or a tuple of these.
///
/// An address counts without its port. IPv6 counts by its /64, and IPv4 mapped into IPv6 as IPv4.
///
/// ```
/// struct Tenant(u32);
///
/// impl tidegate::Key for Tenant {
///     fn with_bytes<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
///         self.0.with_bytes(read)
///     }
/// }
///
/// let limiter = tidegate::Limiter::new("1/min".parse()?);
/// assert!(limiter.check((Tenant(7), "search")).is_allowed());
/// assert!(limiter.check((Tenant(7), "export")).is_allowed());
/// assert!(!limiter.check((Tenant(7), "export")).is_allowed());
/// # Ok::<(), tidegate::RateError>(())
/// ```
pub trait Key {
    /// Calls `read` with bytes that are equal exactly when two keys should share a counter.
    fn with_bytes<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T;
}

// No text starts with these bytes, so nobody can pick a name that is another caller's address.
const INTEGER: u8 = 0xF8;
const NEGATIVE: u8 = 0xF9;
const ADDRESS: u8 = 0xFA;
const TUPLE: u8 = 0xFB;

macro_rules! key {
    ($($type:ty),+ => |$key:ident, $read:ident| $body:expr) => {$(
        impl Key for $type {
            #[inline]
            fn with_bytes<T>(&self, $read: impl FnOnce(&[u8]) -> T) -> T {
                let $key = self;
                $body
            }
        }
    )+};
}

key!(str, String, Box<str>, std::sync::Arc<str>, std::borrow::Cow<'_, str>
    => |text, read| read(text.as_bytes()));
key!([u8], Vec<u8> => |bytes, read| read(bytes));
key!(() => |_unit, read| read(&[]));
key!(u128 => |number, read| tagged(INTEGER, *number, read));
key!(u8, u16, u32, u64, usize => |number, read| tagged(INTEGER, *number as u128, read));
key!(i8, i16, i32, i64, isize => |number, read| {
    tagged(if *number < 0 { NEGATIVE } else { INTEGER }, number.unsigned_abs() as u128, read)
});
key!(IpAddr => |ip, read| with_address(*ip, DEFAULT_IPV6_PREFIX, read));
key!(Ipv4Addr, Ipv6Addr => |ip, read| IpAddr::from(*ip).with_bytes(read));
key!(SocketAddr => |socket, read| socket.ip().with_bytes(read));

impl<const N: usize> Key for [u8; N] {
    fn with_bytes<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
        read(self)
    }
}

impl<K: Key + ?Sized> Key for &K {
    #[inline]
    fn with_bytes<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
        (**self).with_bytes(read)
    }
}

macro_rules! tuple_key {
    ($($part:ident $index:tt),+) => {
        impl<$($part: Key),+> Key for ($($part,)+) {
            fn with_bytes<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
                let mut parts = Parts::default();
                parts.0.push(TUPLE);
                $(self.$index.with_bytes(|bytes| parts.push(bytes));)+
                read(&parts.0)
            }
        }
    };
}

tuple_key!(A 0, B 1);
tuple_key!(A 0, B 1, C 2);
tuple_key!(A 0, B 1, C 2, D 3);

/// Leading zeros are left off: the hash costs by the word.
#[inline]
fn tagged<T>(tag: u8, number: u128, read: impl FnOnce(&[u8]) -> T) -> T {
    let mut bytes = [tag; 17];
    bytes[1..].copy_from_slice(&number.to_le_bytes());
    read(&bytes[..17 - number.leading_zeros() as usize / 8])
}

#[inline]
pub(crate) fn with_address<T>(ip: IpAddr, ipv6_prefix: u8, read: impl FnOnce(&[u8]) -> T) -> T {
    match ip.to_canonical() {
        IpAddr::V4(ip) => {
            let [a, b, c, d] = ip.octets();
            read(&[ADDRESS, a, b, c, d])
        }
        IpAddr::V6(ip) => {
            let host = u128::MAX.checked_shr(ipv6_prefix.into()).unwrap_or(0);
            let mut bytes = [ADDRESS; 17];
            bytes[1..].copy_from_slice(&(ip.to_bits() & !host).to_be_bytes());
            read(&bytes)
        }
    }
}

/// The start of a SHA-256. It names things in Redis and in the state file, so it must never change.
#[cfg(feature = "policy")]
pub(crate) fn digest<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let whole = <sha2::Sha256 as sha2::Digest>::digest(bytes);
    std::array::from_fn(|at| whole[at])
}

/// The parts of a key, each after its length, so that no two lists of parts give the same bytes.
#[derive(Default)]
pub(crate) struct Parts(pub(crate) SmallVec<[u8; 256]>);

impl Parts {
    #[inline(always)]
    pub(crate) fn push(&mut self, part: &[u8]) {
        self.push_number(part.len() as u64);
        self.0.extend_from_slice(part);
    }

    /// Seven bits to a byte, low first; the high bit says that more follow.
    #[inline(always)]
    pub(crate) fn push_number(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(key: impl Key) -> Vec<u8> {
        key.with_bytes(<[u8]>::to_vec)
    }

    fn ip(text: &str) -> Vec<u8> {
        bytes(text.parse::<IpAddr>().unwrap())
    }

    #[test]
    fn one_thing_is_one_key_whatever_its_type() {
        assert_eq!(bytes("a"), bytes(String::from("a")));
        assert_eq!(bytes(7u8), bytes(7i64));
        assert_eq!(ip("192.0.2.1"), ip("::ffff:192.0.2.1"));
        assert_eq!(ip("2001:db8::1"), ip("2001:db8::2"));
    }

    #[test]
    fn different_things_are_different_keys() {
        assert_ne!(bytes(-7), bytes(7));
        assert_ne!(bytes(256), bytes(1));
        assert_ne!(bytes(("ab", "c")), bytes(("a", "bc")));
        assert_ne!(bytes("abcd"), ip("97.98.99.100"));
        assert_ne!(ip("2001:db8:0:1::"), ip("2001:db8:0:2::"));
    }
}
