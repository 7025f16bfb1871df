//! A client is counted as itself, however it spells its address or its name.

use tidegate::{Request, RequestError, http::HttpRequest};

use crate::{engine, head};

/// The `ip` that a policy with these settings sees, found by which limit applies.
fn client(
    settings: &str,
    peer: &str,
    gateway: bool,
    headers: &[(&str, &str)],
) -> Result<String, RequestError> {
    let known = ["192.0.2.1", "192.0.2.2", "198.51.100.9", "10.0.0.1", "10.0.0.2", "2001:db8::1"];
    let limits = known.map(|ip| format!("{{name: '{ip}', match: {{ip: '{ip}'}}, rate: 1/s}}"));
    let (engine, _) = engine(&format!("{settings}\nlimits: [{}]", limits.join(", ")));
    let head = head("GET /", &[headers, &[("x-forwarded-uri", "/")]].concat());
    let from = if gateway { HttpRequest::from_gateway } else { HttpRequest::from_client };
    Ok(engine.check_http(&from(&head, peer.parse().unwrap()))?.limit().unwrap().to_owned())
}

const XFF: &str = "x-forwarded-for";
const TRUSTING: &str = "trusted_proxies: [10.0.0.0/8]";

#[test]
fn the_client_is_the_rightmost_address_that_is_not_trusted() {
    for (settings, peer, lines, expected) in [
        ("", "192.0.2.1", &["198.51.100.9"][..], "192.0.2.1"),
        (TRUSTING, "192.0.2.1", &["198.51.100.9, 10.0.0.1"], "192.0.2.1"),
        (TRUSTING, "10.0.0.1", &[], "10.0.0.1"),
        (TRUSTING, "::ffff:10.0.0.1", &["198.51.100.9, 192.0.2.1:4711"], "192.0.2.1"),
        (TRUSTING, "10.0.0.1", &["198.51.100.9", "192.0.2.1,", "10.0.0.2"], "192.0.2.1"),
        (TRUSTING, "10.0.0.1", &["junk, 192.0.2.1"], "192.0.2.1"),
        (TRUSTING, "10.0.0.1", &["198.51.100.9, unknown, 10.0.0.2"], "10.0.0.2"),
        (TRUSTING, "10.0.0.1", &["10.0.0.2"], "10.0.0.2"),
    ] {
        let headers: Vec<_> = lines.iter().map(|line| (XFF, *line)).collect();
        assert_eq!(client(settings, peer, false, &headers).unwrap(), expected, "{peer} {lines:?}");
    }
}

#[test]
fn at_forward_auth_the_gateways_own_entry_is_the_peer() {
    let seen = |settings, line| client(settings, "10.0.0.1", true, &[(XFF, line)]);
    assert_eq!(seen("", "198.51.100.9, 192.0.2.1").unwrap(), "192.0.2.1");
    assert_eq!(seen("", "198.51.100.9, 10.0.0.2").unwrap(), "10.0.0.2");
    assert_eq!(seen(TRUSTING, "198.51.100.9, 192.0.2.1, 10.0.0.2").unwrap(), "192.0.2.1");
    assert_eq!(
        seen("", "192.0.2.1, junk"),
        Err(RequestError::NotAnAddress("X-Forwarded-For".into()))
    );
}

#[test]
fn a_cdns_header_is_read_from_trusted_peers_only() {
    let settings = format!("{TRUSTING}\nclient_ip_header: CF-Connecting-IP");
    let headers = [("cf-connecting-ip", "192.0.2.2"), (XFF, "198.51.100.9")];
    assert_eq!(client(&settings, "10.0.0.1", false, &headers).unwrap(), "192.0.2.2");
    assert_eq!(client(&settings, "192.0.2.1", false, &headers).unwrap(), "192.0.2.1");
    assert_eq!(client(&settings, "10.0.0.1", false, &headers[1..]).unwrap(), "10.0.0.1");
    assert_eq!(client(&settings, "10.0.0.1", true, &headers).unwrap(), "198.51.100.9");
}

#[test]
fn any_forwarding_header_gives_each_client_its_own_address() {
    for (header, line, expected) in [
        ("Forwarded", "for=192.0.2.1;proto=https", "192.0.2.1"),
        (
            "Forwarded",
            r#"for=198.51.100.9, proto=http; For="[2001:db8::1]:4711", for=10.0.0.2"#,
            "2001:db8::1",
        ),
        ("Forwarded", r#"for="198.51.100.9, for="192.0.2.1:_a""#, "192.0.2.1"),
        ("Forwarded", r#"for=192.0.2.1;host="a,for=198.51.100.9""#, "192.0.2.1"),
        ("Forwarded", "for=198.51.100.9, for=unknown", "10.0.0.1"),
        ("CloudFront-Viewer-Address", "192.0.2.1:46532", "192.0.2.1"),
        ("CloudFront-Viewer-Address", "2001:db8::1:46532", "2001:db8::1"),
        ("CloudFront-Viewer-Address", "2001:db8::1:443", "2001:db8::1"),
        ("X-Forwarded-For", "198.51.100.9, 192.0.2.1, 10.0.0.2", "192.0.2.1"),
        ("X-Original-Forwarded-For", "198.51.100.9, 192.0.2.1, 10.0.0.2", "192.0.2.1"),
    ] {
        let settings = format!("{TRUSTING}\nclient_ip_header: {header}");
        assert_eq!(
            client(&settings, "10.0.0.1", false, &[(header, line)]).unwrap(),
            expected,
            "{line}"
        );
    }
}

#[test]
fn a_built_in_or_defined_name_may_be_in_any_letter_case() {
    for key in ["IP", "Host", "METHOD", "Path", "Header.X-User", "Query.q", "Bearer", "USER"] {
        let (engine, _) = engine(&format!(
            "attributes: {{user: {{from: header.x-user}}}}\nlimits: [{{name: l, key: {key}, rate: 1/h}}]"
        ));
        let head =
            head("GET /?q=1", &[("host", "a"), ("x-user", "ann"), ("authorization", "Bearer t")]);
        let request = HttpRequest::from_client(&head, "192.0.2.1".parse().unwrap());
        assert_eq!(
            [(); 2].map(|()| engine.check_http(&request).unwrap().status()),
            [200, 429],
            "{key}"
        );
        assert_eq!(engine.policy().warnings(), [""; 0]);
    }
    let (engine, _) = engine("limits: [{name: l, key: IP, rate: 1/h}]");
    let status = |name| engine.check(&Request::new().with(name, "192.0.2.1")).unwrap().status();
    assert_eq!([status("IP"), status("ip")], [200, 429]);
}

#[test]
fn text_in_latin_1_keeps_its_letters() {
    for key in ["header.x-name", "query.name", "cookie.name", "path"] {
        let (engine, _) = engine(&format!("limits: [{{name: l, key: {key}, rate: 1/h}}]"));
        let status = |name: &[u8]| {
            let escaped: String = name.iter().map(|byte| format!("%{byte:02X}")).collect();
            let mut head = head(
                &format!("GET /{escaped}?name={escaped}"),
                &[("cookie", &format!("name={escaped}"))],
            );
            head.headers.insert("x-name", http::HeaderValue::from_bytes(name).unwrap());
            let request = HttpRequest::from_client(&head, "192.0.2.1".parse().unwrap());
            engine.check_http(&request).unwrap().status()
        };
        let names = [&b"M\xfcller"[..], b"M\xf6ller", "Müller".as_bytes()];
        assert_eq!(names.map(status), [200, 200, 429], "{key}");
    }
}

crate::stores::on_every_store!(
    the_client_is_the_rightmost_address_that_is_not_trusted,
    at_forward_auth_the_gateways_own_entry_is_the_peer,
    a_cdns_header_is_read_from_trusted_peers_only,
    any_forwarding_header_gives_each_client_its_own_address,
    a_built_in_or_defined_name_may_be_in_any_letter_case,
    text_in_latin_1_keeps_its_letters,
);
