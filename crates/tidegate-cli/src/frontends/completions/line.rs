//! One report: a line of a gateway's access log, of `name=value` words.

use std::time::Duration;

use tidegate::{Ending, Report};

/// nginx's status for a client that hung up before the answer.
const CLIENT_LEFT: u16 = 499;
const MAX_ID_BYTES: usize = 128;
const MAX_HEADERS: usize = 32;

#[derive(Debug, PartialEq)]
pub(crate) enum Line {
    Finished {
        ticket: String,
        ending: Ending,
        report: Report,
    },
    /// The gateway asked about the request, and never got an answer.
    Abandoned {
        request_id: String,
    },
    /// HAProxy also reports the requests that hold nothing.
    NothingHeld,
}

impl Line {
    /// Whatever is not a known field is passed over, as a syslog header is. `None` if it is no report.
    pub(crate) fn parse(datagram: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(datagram);
        // HAProxy quotes each value, and its own log line follows the last one.
        let text = text.split_once("\"]").map_or(&*text, |(ours, _)| ours);
        let words = || text.split_ascii_whitespace().filter_map(|word| word.split_once('='));
        let fields = || words().map(|(name, value)| (name, value.trim_matches('"')));
        // The first counts, since a backend's header comes later and may hold more words.
        let field = |wanted| Some(fields().find(|(name, _)| *name == wanted)?.1);
        let ticket = match (field("ticket")?, field("request")) {
            ("none", _) | ("" | "-", Some("" | "-")) => return Some(Self::NothingHeld),
            ("" | "-", Some(id)) if id.len() <= MAX_ID_BYTES => {
                return Some(Self::Abandoned { request_id: id.to_owned() });
            }
            (ticket, _) => ticket,
        };
        if ticket.len() != 32 || !ticket.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }

        let status = field("status").and_then(|status| status.parse().ok());
        let (ending, client_left) = ending(status, field("state").unwrap_or_default());
        let time = |name, unit: f64| {
            Duration::try_from_secs_f64(field(name)?.parse::<f64>().ok()? * unit).ok()
        };
        let first_byte = time("first_byte", 1.0).or_else(|| time("first_byte_ms", 1e-3));
        let first_byte = first_byte.and_then(|time| time.as_micros().try_into().ok());
        let header = |(name, value): (&str, &str)| {
            Some((name.strip_prefix("header.")?.to_ascii_lowercase(), value.to_owned()))
        };
        let headers = fields().filter_map(header).take(MAX_HEADERS).collect();
        // nginx gives these statuses itself for a body that is cut off, late or too large. HAProxy passes a body on as
        // it comes, and does not say whether a client that left had sent all of it.
        let is_clients_fault =
            matches!(status, Some(400 | 408 | 413)) || client_left && field("body") == Some("1");
        let was_uploading = first_byte.is_none() && is_clients_fault;
        let report = Report { client_left, was_uploading, first_byte, headers };
        Some(Self::Finished { ticket: ticket.to_owned(), ending, report })
    }
}

/// Returns how the request ended, and whether its client left before the answer. `state` is HAProxy's: who ended the
/// exchange, and at which stage.
fn ending(status: Option<u16>, state: &str) -> (Ending, bool) {
    match (status.filter(|status| (100..600).contains(status)), state.as_bytes()) {
        (None | Some(CLIENT_LEFT), _) | (_, [b'C' | b'c', b'R' | b'Q' | b'C' | b'H']) => {
            (Ending::unknown(), true)
        }
        (Some(status), [b'S' | b's', b'D']) => (Ending::error().with_status(status), false),
        (Some(status), _) => (Ending::status(status), false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICKET: &str = "0123456789abcdef0123456789abcdef";

    fn finished(rest: &str) -> (Ending, Report) {
        let line = format!("<190>Jan  4 15:41:13 nginx: ticket={TICKET} request=a {rest}\n");
        match Line::parse(line.as_bytes()) {
            Some(Line::Finished { ticket, ending, report }) if ticket == TICKET => (ending, report),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_line_gives_the_status_the_latency_and_the_costs() {
        let (ending, report) = finished("status=401 first_byte=0.012 header.X-Cost=7 status=200");
        assert_eq!((ending, report.first_byte), (Ending::status(401), Some(12_000)));
        assert_eq!(report.headers, [("x-cost".to_owned(), "7".to_owned())]);
        assert_eq!(finished("status=200 first_byte_ms=3").1.first_byte, Some(3_000));
        assert_eq!(finished("status=200 first_byte_ms=-1").1.first_byte, None);
    }

    #[test]
    fn it_tells_a_client_that_left_from_a_backend_that_failed() {
        for rest in ["status=499", "status=000", "status=-1 state=CH", "status=503 state=CC"] {
            let (ending, report) = finished(rest);
            assert_eq!((ending, report.client_left), (Ending::unknown(), true), "{rest}");
        }
        assert_eq!(finished("status=200 state=CD").0, Ending::status(200));
        assert_eq!(finished("status=200 state=SD").0, Ending::error().with_status(200));
    }

    #[test]
    fn a_line_with_no_ticket_abandons_its_request_or_is_malformed() {
        let abandoned = Line::Abandoned { request_id: "a".into() };
        assert_eq!(Line::parse(b"ticket=- request=a status=499"), Some(abandoned));
        let of_haproxy = br#"<134>1 - [tidegate@0 ticket="none" request="a"] "GET / HTTP/1.1""#;
        assert_eq!(Line::parse(of_haproxy), Some(Line::NothingHeld));
        for line in [&b""[..], b"\xff\x00", b"ticket=12 request=a", b"status=200"] {
            assert_eq!(Line::parse(line), None);
        }
    }
}
