//! Which format a line is in.

use super::{
    Entry,
    fields::Wanted,
    gatherer::{Cause, Gatherer},
    json::Json,
    template::Template,
};

/// Each with the first of its fields that a line may lack. A line that fits two is the earlier one's.
const KNOWN: [(&str, &str); 4] = [
    // Apache's `vhost_combined`.
    (
        r#"$host $remote_addr $ident $remote_user [$time_local] "$request" $status $bytes "$http_referer" "$http_user_agent""#,
        "http_referer",
    ),
    // Common, combined, and the `main` of nginx's own packages.
    (
        r#"$remote_addr $ident $remote_user [$time_local] "$request" $status $bytes "$http_referer" "$http_user_agent" "$http_x_forwarded_for""#,
        "http_referer",
    ),
    // Istio's default.
    (
        r#"[$start_time] "$request" $status $flags $details $termination "$failure" $received $sent $duration_ms $upstream_time "$http_x_forwarded_for" "$http_user_agent" "$http_x_request_id" "$host" "$upstream" $cluster $upstream_local $local $remote_addr $rest"#,
        "",
    ),
    // Envoy's default.
    (
        r#"[$start_time] "$request" $status $flags $received $sent $duration_ms $upstream_time "$http_x_forwarded_for" "$http_user_agent" "$http_x_request_id" "$host" "$upstream""#,
        "",
    ),
];

#[derive(Clone)]
pub(super) struct Formats<'a> {
    /// The one that last fitted comes first.
    templates: Vec<Template>,
    /// `None` if the user has given a format.
    json: Option<Json>,
    gatherer: Gatherer<'a>,
}

impl<'a> Formats<'a> {
    pub(super) fn new(given: Option<&str>, wanted: &'a Wanted<'a>) -> anyhow::Result<Self> {
        let given = given.map(crate::import::nginx::log_format).transpose()?;
        let given = given.filter(|format| {
            !["common", "combined", "main", "envoy", "json"].contains(&format.as_str())
        });
        let templates = match &given {
            Some(format) => vec![Template::new(format, "", wanted)?],
            None => KNOWN
                .iter()
                .map(|(format, optional)| Template::new(format, optional, wanted))
                .collect::<Result<_, _>>()?,
        };
        Ok(Self {
            templates,
            json: given.is_none().then(Json::default),
            gatherer: Gatherer::new(wanted),
        })
    }

    #[inline]
    pub(super) fn parse(&mut self, line: &[u8], entry: &mut Entry) -> Result<(), Cause> {
        self.parse_bare(line, entry).or_else(|cause| {
            // `docker compose logs` puts the service's name first.
            let after_name = &line[memchr::memchr(b' ', line).unwrap_or(0)..];
            after_name
                .trim_ascii_start()
                .strip_prefix(b"| ")
                .map_or(Err(cause), |rest| self.parse_bare(rest, entry))
        })
    }

    #[inline]
    fn parse_bare(&mut self, line: &[u8], entry: &mut Entry) -> Result<(), Cause> {
        let Self { templates, json, gatherer } = self;
        if let Some(json) = json.as_mut().filter(|_| line.starts_with(b"{")) {
            gatherer.begin(entry);
            return json.parse(line, gatherer, entry).and_then(|()| gatherer.finish(entry));
        }
        let mut first_cause = None;
        for nth in 0..templates.len() {
            gatherer.begin(entry);
            match templates[nth].parse(line, gatherer, entry).and_then(|()| gatherer.finish(entry))
            {
                Ok(()) => {
                    templates[..=nth].rotate_right(nth.min(1));
                    return Ok(());
                }
                Err(cause) => first_cause = first_cause.or(Some(cause)),
            }
        }
        Err(first_cause.unwrap_or_default())
    }
}
