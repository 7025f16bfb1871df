//! The settings that say who a client is: proxies, IPv6 prefixes and tokens.

use super::{Compiler, is_header_name};
use crate::{
    document::{At, Problem, Scalar},
    key::DEFAULT_IPV6_PREFIX,
    policy::{PolicySpec, attributes::address::parse_network, spec::JwtSpec},
};

impl Compiler<'_> {
    pub(super) fn clients(&mut self, spec: &PolicySpec) {
        let proxies = spec.trusted_proxies.as_ref().map_or(&[][..], |list| &list.items);
        for proxy in proxies {
            match parse_network(proxy) {
                Some(network) => *self.attributes.trust.proxies.entry(network) = (),
                None => self.problems.push(not_a_network(proxy, proxy)),
            }
        }

        if let Some(header) = &spec.client_ip_header {
            if proxies.is_empty() {
                let problem = header.problem(
                    "anyone can send this header, so it is read only from trusted proxies",
                );
                self.problems
                    .push(problem.fix("list the CDN's or proxy's addresses in `trusted_proxies`"));
            }
            if !is_header_name(header) {
                self.problems.push(
                    header
                        .problem("this is not a header name")
                        .fix("write one like `CF-Connecting-IP`"),
                );
            }
            let name = header.to_ascii_lowercase();
            let name = format!("header.{}", name.trim_start_matches("header."));
            self.attributes.trust.client_ip_header = Some(name);
        }

        let prefix = spec.ipv6_prefix.as_ref().and_then(|prefix| self.accept(ipv6_prefix(prefix)));
        self.attributes.ipv6_prefix = prefix.unwrap_or(DEFAULT_IPV6_PREFIX);

        if let Some(jwt) = &spec.jwt {
            let result = self.jwt(jwt);
            self.accept(result);
        }
    }

    #[cfg(feature = "jwt")]
    fn jwt(&mut self, spec: &At<JwtSpec>) -> Result<(), Problem> {
        use crate::{
            document::{MAX_DOCUMENT_BYTES, OneOrMany},
            policy::attributes::jwt::Verifier,
        };

        if spec.secret_env.is_none() && spec.jwks.is_none() {
            return Err(spec
                .problem("`jwt` has no key to verify with")
                .fix("add `secret_env` or `jwks`"));
        }
        // The name is not repeated, in case it is the secret itself.
        let secret = spec.secret_env.as_ref().map(|name| {
            std::env::var(&name.value).ok().filter(|secret| !secret.is_empty()).ok_or_else(|| {
                let shown =
                    name.bytes().all(|b| b.is_ascii_uppercase() || b.is_ascii_digit() || b == b'_');
                let variable = if shown { &name.value } else { "named here" };
                name.problem(format!("the environment variable {variable} is not set"))
                    .fix("export the secret under this name")
            })
        });
        let is_url =
            |jwks: &&At<String>| jwks.starts_with("https://") || jwks.starts_with("http://");
        let texts = |list: &Option<OneOrMany<String>>| {
            list.iter().flat_map(|list| &list.items).map(|item| item.value.clone()).collect()
        };
        let verifier = Verifier::new(
            secret.transpose()?.as_deref(),
            spec.jwks.as_ref().filter(is_url).map(|url| url.value.clone()),
            texts(&spec.issuer),
            texts(&spec.audience),
        );
        if let Some(file) = spec.jwks.as_ref().filter(|jwks| !is_url(jwks)) {
            let jwks = self.read_beside(file, file, MAX_DOCUMENT_BYTES)?;
            let in_file = |problem: String| file.problem(format!("{}: {problem}", file.value));
            let unusable = verifier.set_jwks(&jwks).map_err(|error| in_file(error.to_string()))?;
            self.warnings.extend(unusable.into_iter().map(in_file));
        }
        self.attributes.verifier = Some(verifier.into());
        Ok(())
    }

    #[cfg(not(feature = "jwt"))]
    fn jwt(&mut self, spec: &At<JwtSpec>) -> Result<(), Problem> {
        Err(spec.problem("this build cannot verify tokens").fix("enable tidegate's `jwt` feature"))
    }
}

fn ipv6_prefix(written: &At<Scalar>) -> Result<u8, Problem> {
    let bits = written.trim_start_matches('/').parse().ok().filter(|bits| (1..=128).contains(bits));
    bits.ok_or_else(|| {
        written.problem("`ipv6_prefix` is out of range").fix("use a number from 1 to 128")
    })
}

pub(super) fn not_a_network<T>(at: &At<T>, text: &str) -> Problem {
    at.problem(format!("`{text}` is not an address or a CIDR range"))
        .fix("write one like `192.0.2.1`, `10.0.0.0/8` or `2001:db8::/32`")
}
