//! The names of our keys in Redis. These are stored data: a change here orphans every counter.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

/// Hash tags, with their Cluster slots, which are evenly spaced. A script can touch only one slot,
/// so a modest fixed set lets decisions share calls while still spreading over many primaries.
const TAGS: [(&str, u16); 32] = [
    ("nbd", 256),
    ("ope", 768),
    ("eng", 1279),
    ("nqe", 1793),
    ("bgq", 2304),
    ("cup", 2816),
    ("abj", 3327),
    ("btp", 3841),
    ("nsf", 4352),
    ("oag", 4864),
    ("orf", 5377),
    ("dmd", 5887),
    ("bvs", 6400),
    ("cdr", 6912),
    ("ash", 7423),
    ("ber", 7937),
    ("elz", 8449),
    ("lwc", 8961),
    ("dmz", 9472),
    ("mvc", 9984),
    ("cdl", 10495),
    ("bvm", 11007),
    ("hho", 11520),
    ("asv", 12032),
    ("gyc", 12543),
    ("doy", 13057),
    ("bru", 13570),
    ("eny", 14080),
    ("aqu", 14593),
    ("bgo", 15103),
    ("hym", 15616),
    ("abt", 16128),
];

/// One of the fixed hash tags.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
pub(crate) struct Tag(u8);

impl Tag {
    pub(crate) const COUNT: usize = TAGS.len();

    pub(crate) fn of(key: &KeyDigest) -> Self {
        Self(key[0] % Self::COUNT as u8)
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    pub(crate) fn index(self) -> usize {
        usize::from(self.0) % Self::COUNT
    }

    pub(crate) fn slot(self) -> u16 {
        TAGS[self.index()].1
    }

    pub(crate) fn write_prefix(self, prefix: &str, name: &mut String) {
        name.extend([prefix, ":{", TAGS[self.index()].0, "}:"]);
    }
}

pub(crate) type LimitDigest = [u8; 8];
/// This stands where a limit's digest does, in the name of a guard.
const GUARDS: LimitDigest = [0; 8];
/// No key's text goes to Redis, as it may be an API key.
pub(crate) type KeyDigest = [u8; 16];

/// One counter in Redis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct CounterId {
    pub(crate) limit: LimitDigest,
    key: KeyDigest,
    pub(crate) shard: u8,
    pub(crate) tag: Tag,
}

impl CounterId {
    /// The tag comes from the key alone, so that one user's limits share a slot and are charged in
    /// one call. A counter's shards are spread evenly from there.
    pub(crate) fn new(limit: LimitDigest, key: KeyDigest, shard: usize, shards: usize) -> Self {
        let tag = (usize::from(key[0]) + shard * Tag::COUNT / shards) % Tag::COUNT;
        Self { limit, key, shard: shard as u8, tag: Tag(tag as u8) }
    }

    /// The counter that lets one operation of the backlog happen only once.
    pub(crate) fn guard(tag: Tag, token: u128) -> Self {
        Self { limit: GUARDS, key: token.to_be_bytes(), shard: 0, tag }
    }

    pub(crate) fn is_guard(&self) -> bool {
        self.limit == GUARDS
    }

    /// The key that records what has been put back in this counter. No limit has that many shards.
    pub(crate) fn restore_marker(self) -> Self {
        Self { shard: self.shard | 128, ..self }
    }

    pub(crate) fn to_bytes(self) -> [u8; 26] {
        let mut bytes = [0; 26];
        bytes[..8].copy_from_slice(&self.limit);
        bytes[8..24].copy_from_slice(&self.key);
        [bytes[24], bytes[25]] = [self.shard, self.tag.0];
        bytes
    }

    pub(crate) fn from_bytes(bytes: [u8; 26]) -> Self {
        let (limit, key) =
            (std::array::from_fn(|at| bytes[at]), std::array::from_fn(|at| bytes[8 + at]));
        Self { limit, key, shard: bytes[24], tag: Tag(bytes[25]) }
    }

    /// A byte that is as good as random.
    pub(crate) fn spread(&self) -> u8 {
        self.key[1] ^ self.limit[0] ^ self.shard
    }

    pub(crate) fn write_name(&self, prefix: &str, name: &mut String) {
        self.tag.write_prefix(prefix, name);
        URL_SAFE_NO_PAD.encode_string(self.limit, name);
        name.push(':');
        URL_SAFE_NO_PAD.encode_string(self.key, name);
        if self.shard > 0 {
            name.extend([":", &self.shard.to_string()]);
        }
    }
}
