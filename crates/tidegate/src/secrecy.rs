//! Which values may be credentials, and how to show one without giving it away.

use std::borrow::Cow;

/// Whether an attribute of this name is likely to hold a credential. Whatever a client sends is, unless its
/// name says that it is something else.
pub fn is_secret_name(name: &str) -> bool {
    const SECRET: [&str; 10] = [
        "key",
        "token",
        "secret",
        "pass",
        "auth",
        "session",
        "cookie",
        "credential",
        "bearer",
        "signature",
    ];
    const HARMLESS: [&str; 9] = [
        "user",
        "tenant",
        "account",
        "customer",
        "team",
        "agent",
        "origin",
        "forwarded",
        "real-ip",
    ];
    // `x-original-uri` is no origin.
    let name = name.to_ascii_lowercase().replace("original", "");
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    let is_sent = ["header.", "query.", "entry."].iter().any(|family| name.starts_with(family));
    // Envoy's name for a constant.
    name != "generic_key" && (has(&SECRET) || is_sent && (!has(&HARMLESS) || has(&["jwt"])))
}

/// A long run of letters and digits together, whatever it is called.
fn looks_random(word: &str) -> bool {
    let is_random = |run: &str| {
        let is_mixed = run.contains(|letter: char| letter.is_ascii_digit())
            && run.contains(char::is_alphabetic);
        run.len() >= 40 || run.len() >= 20 && is_mixed
    };
    !word.contains([' ', '@'])
        && (word.len() >= 20 && word.starts_with("eyJ") || word.split(['.', ':']).any(is_random))
        || word.len() >= 40 && !word.contains([' ', '.'])
}

/// A value as it may be shown: whole, or if it may be a credential, its first few characters and a digest.
pub fn shown(value: &str, is_secret: bool) -> Cow<'_, str> {
    const LONGEST: usize = 200;
    if is_secret || looks_random(value) && !value.starts_with('/') {
        let start: String = value.chars().take((value.chars().count() / 4).min(6)).collect();
        // Enough to tell keys apart on a page.
        let [high, low] = crate::key::digest(value.as_bytes());
        return format!("{start}…{high:02x}{low:02x}").into();
    }
    if let Some((before, _)) = value.split_once('?').filter(|(_, query)| query.contains('=')) {
        return format!("{}?…", shown(before, false)).into();
    }
    let whole = match value.starts_with('/') && value.split('/').any(looks_random) {
        true => value
            .split('/')
            .map(|segment| shown(segment, false))
            .collect::<Vec<_>>()
            .join("/")
            .into(),
        false => Cow::Borrowed(value),
    };
    if whole.len() > LONGEST {
        format!("{}…", &whole[..whole.floor_char_boundary(LONGEST)]).into()
    } else {
        whole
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
            "query.k",
            "cookie.user",
            "apiToken",
            "entry.1",
            "header.x-user-jwt",
            "header.x-original-uri",
        ] {
            assert!(is_secret_name(name), "{name}");
        }
        for name in ["ip", "user", "jwt.sub", "header.x-user-id", "path.id", "remote_address"] {
            assert!(!is_secret_name(name), "{name}");
        }
        for plain in [
            "ann",
            "ann.longer.name.2@example.com",
            "2001:db8:1234:5678:9abc::1",
            "/v2/projects/12345/members",
        ] {
            assert_eq!(shown(plain, false), plain);
        }
        assert!(shown("k-1", true).starts_with('…') && shown("k-1", true) != shown("k-2", true));
        assert!(
            shown("/k/SG.ngeVfQFYQlKU0ufo8x5d1A.TwL2iGABf9DHoTf", false).starts_with("/k/SG.nge…")
        );
        assert!(shown("12345:AAHdqTcvCH1vGWJxfSeofS", false).starts_with("12345:…"));
        assert!(
            shown("amqp://svc:Zx9fQ2mLp7Rt4vB8nK1sW6yH3jD5@broker/prod", false)
                .starts_with("amqp:/…")
        );
        assert_eq!(shown("/a.json?k=v", false), "/a.json?…");
        assert!(shown("sk_live_4eC39HqLyjWDarjtT1", false).starts_with("sk_liv…"));
        assert!(shown("/reset/4eC39HqLyjWDarjtT1zdp7dc/go", false).starts_with("/reset/4eC39H…"));
    }
}
