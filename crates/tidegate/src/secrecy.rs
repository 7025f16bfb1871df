//! Which values may be credentials, and how to show one without giving it away.

use std::borrow::Cow;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// Whether an attribute of this name is taken for a credential when the policy does not say.
///
/// Whatever a client sends is one, apart from a few standard headers. A name that the policy or a
/// caller chose is one if any of its words says so.
pub fn is_secret_name(name: &str) -> bool {
    const HARMLESS_HEADERS: [&str; 5] =
        ["user-agent", "origin", "host", "x-forwarded-for", "x-real-ip"];
    match name.split_once('.') {
        Some(("header", header)) => !HARMLESS_HEADERS.contains(&header),
        Some(("query" | "cookie" | "entry", _)) => true,
        Some(("jwt", claim)) => words(claim).iter().any(|word| is_secret_word(word)),
        // This is Envoy's name for a constant.
        _ if name == "generic_key" => false,
        _ => words(name).iter().any(|word| is_secret_word(word)),
    }
}

fn is_secret_word(word: &str) -> bool {
    const WHOLE_WORDS: [&str; 5] = ["pin", "otp", "totp", "jwt", "sid"];
    const ORDINARY_WORDS: [&str; 8] =
        ["monkey", "keyword", "author", "authors", "authority", "passenger", "bypass", "compass"];
    const PARTS: [&str; 10] = [
        "key",
        "pass",
        "auth",
        "token",
        "secret",
        "session",
        "cookie",
        "credential",
        "bearer",
        "signature",
    ];
    if ORDINARY_WORDS.contains(&word) {
        return false;
    }
    WHOLE_WORDS.contains(&word) || PARTS.iter().any(|part| word.contains(part))
}

/// The words of `api_key`, `api-key` or `apiKey`, in lower case.
fn words(name: &str) -> Vec<String> {
    let (mut words, mut previous) = (vec![String::new()], ' ');
    for letter in name.chars() {
        if !letter.is_alphabetic() || letter.is_uppercase() && previous.is_lowercase() {
            words.push(String::new());
        }
        if let Some(word) = words.last_mut()
            && letter.is_alphabetic()
        {
            word.extend(letter.to_lowercase());
        }
        previous = letter;
    }
    words
}

/// Whether it is a long run of ASCII letters and digits, as generated credentials are.
fn looks_random(word: &str) -> bool {
    let is_random = |run: &str| {
        let is_mixed = run.contains(|letter: char| letter.is_ascii_digit())
            && run.contains(char::is_alphabetic);
        run.len() >= 40 || run.len() >= 20 && is_mixed
    };
    if !word.is_ascii() || word.contains(' ') {
        return false;
    }
    let is_jwt = word.len() >= 20 && word.starts_with("eyJ");
    let is_long = word.len() >= 40 && !word.contains('.');
    is_long || !word.contains('@') && (is_jwt || word.split(['.', ':']).any(is_random))
}

/// A value as it may be shown. A credential is cut to `…`, after a few characters if it is long
/// enough to spare them.
pub fn shown(value: &str, is_secret: bool) -> Cow<'_, str> {
    if is_secret || looks_random(value) && !value.starts_with('/') {
        let length = value.chars().count();
        let kept = if length < 20 { 0 } else { (length / 4).min(6) };
        return value.chars().take(kept).chain(['…']).collect();
    }
    if let Some((before, query)) = value.split_once('?')
        && query.contains('=')
    {
        return format!("{}?…", shown(before, false)).into();
    }
    if value.starts_with('/') && value.split('/').any(looks_random) {
        let segments: Vec<_> = value.split('/').map(|segment| shown(segment, false)).collect();
        return shortened(&segments.join("/")).into_owned().into();
    }
    shortened(value)
}

pub(crate) fn shortened(value: &str) -> Cow<'_, str> {
    const MAX_BYTES: usize = 200;
    if value.len() <= MAX_BYTES {
        return value.into();
    }
    format!("{}…", &value[..value.floor_char_boundary(MAX_BYTES)]).into()
}

/// The key of digests that may be shown. Without it, nobody can check a guess against them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Secret(pub(crate) [u8; 32]);

impl Secret {
    pub(crate) fn digest(&self, bytes: &[u8]) -> [u8; 32] {
        let mut key = [0; 64];
        key[..32].copy_from_slice(&self.0);
        Hmac::<Sha256>::new(&key.into()).chain_update(bytes).finalize().into_bytes().into()
    }

    pub(crate) fn number(&self, bytes: &[u8]) -> u128 {
        u128::from_be_bytes(self.digest(bytes).as_chunks().0[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_cut_and_identities_are_not() {
        for name in [
            "header.x-api-key",
            "header.x-custom",
            "header.x-user-otp",
            "query.k",
            "cookie.user",
            "apiToken",
            "API_KEY",
            "entry.1",
            "path.pin",
            "path.accesskey",
            "passcode",
            "oauth",
            "api_keys",
            "bearer",
        ] {
            assert!(is_secret_name(name), "{name}");
        }
        for name in ["ip", "user", "jwt.sub", "monkey", "author", "path.id", "remote_address"] {
            assert!(!is_secret_name(name), "{name}");
        }
        for plain in [
            "ann",
            "ann.longer.name.2@example.com",
            "2001:db8:1234:5678:9abc::1",
            "/v2/projects/12345/members",
            "北京天河信息技术发展有限公司",
        ] {
            assert_eq!(shown(plain, false), plain);
        }
        assert_eq!(shown("123456", true), "…");
        for (value, cut) in [
            ("/k/SG.ngeVfQFYQlKU0ufo8x5d1A.TwL2iGABf9DHoTf", "/k/SG.nge…"),
            ("12345:AAHdqTcvCH1vGWJxfSeofS", "12345:…"),
            ("amqp://svc:Zx9fQ2mLp7Rt4vB8nK1sW6yH3jD5@broker/prod", "amqp:/…"),
            ("/a.json?k=v", "/a.json?…"),
            ("sk_live_4eC39HqLyjWDarjtT1", "sk_liv…"),
            ("/reset/4eC39HqLyjWDarjtT1zdp7dc/go", "/reset/4eC39H…/go"),
        ] {
            assert_eq!(shown(value, false), cut);
        }
    }
}
