//! The system's random source, for seeds and secrets.

/// It panics if the system has no random source, as the standard library's hash maps do.
pub(crate) fn bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has no random source");
    bytes
}

pub(crate) fn number() -> u64 {
    u64::from_le_bytes(bytes())
}
