//! The names of the built-in attributes, which may be written in any letter case.

use std::borrow::Cow;

/// A policy cannot define an attribute with one of these names.
pub(crate) const RESERVED: [&str; 4] = ["ip", "method", "host", "path"];
/// These are built in unless the policy defines them.
const REPLACEABLE: [&str; 2] = ["exact_path", "bearer"];
/// Each is followed by a dot and a name.
pub(crate) const FAMILIES: [&str; 5] = ["header", "query", "cookie", "jwt", "path"];

/// `IP` is `ip`, `Header.X-Key` is `header.x-key`, and `JWT.userId` is `jwt.userId`.
#[inline(always)]
pub(crate) fn canonical(name: Cow<'_, str>) -> Cow<'_, str> {
    if !name.bytes().any(|byte| byte.is_ascii_uppercase()) {
        return name;
    }
    respelt(&name).map_or(name, Cow::Owned)
}

#[cold]
fn respelt(name: &str) -> Option<String> {
    let among = |known: &[&'static str], written: &str| {
        known.iter().copied().find(|known| known.eq_ignore_ascii_case(written))
    };
    let Some((family, member)) = name.split_once('.') else {
        return among(&RESERVED, name).or(among(&REPLACEABLE, name)).map(str::to_owned);
    };
    match among(&FAMILIES, family)? {
        "header" => Some(name.to_ascii_lowercase()),
        family => Some(format!("{family}.{member}")),
    }
}
