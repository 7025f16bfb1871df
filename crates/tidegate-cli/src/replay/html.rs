//! A report as one page, with no script and nothing to fetch.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{
    Report, plots,
    report::Limit,
    wording::{Table, duration, number, percent, plain, so_many},
};

pub(crate) fn page(report: &Report) -> String {
    let counts = report.counts;
    let figure = |class: &str, what: &str, count| {
        html! { div.figure { b class=(class) { (number(count)) } span { (what) ", " (percent(count, counts.requests)) } } }
    };
    let unexercised: Vec<_> = report
        .limits
        .iter()
        .filter_map(|limit| Some((&limit.name, limit.not_exercised.as_ref()?)))
        .collect();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "Replay of " (plain(&report.policy)) }
                style { (PreEscaped(include_str!("report.css"))) }
            }
            body {
                h1 { "Replay of " (plain(&report.policy)) }
                p.quiet { (report.scope()) }
                section {
                    div.figures {
                        (figure("allowed", "allowed", report.allowed))
                        (figure("refused", "refused", counts.refused))
                        @if counts.delayed > 0 { (figure("delayed", "delayed", counts.delayed)) }
                        @if counts.shadow_refused > 0 { (figure("shadow", "refused in shadow", counts.shadow_refused)) }
                    }
                    h3 { "Requests in each " (duration(report.step_seconds)) }
                    (plots::traffic(report, &report.timeline, false, plots::WIDE))
                }
                @if let Some(against) = &report.against {
                    section {
                        h2 { "Against " (plain(&against.policy)) }
                        p.quiet { "It refuses " (so_many(against.refused, "request")) "." }
                        div.pair { @for (sentence, rows) in against.changes() { div { p { (sentence) } (table(&rows)) } } }
                    }
                }
                @if !unexercised.is_empty() {
                    section.warning {
                        h2 { "Limits that this log cannot exercise" }
                        @for (name, cause) in unexercised { p { b { (plain(name)) } ": " (plain(cause)) } }
                    }
                }
                @for limit in report.limits.iter().filter(|limit| limit.not_exercised.is_none()) { (section(report, limit)) }
                @if let Some((heading, lines)) = report.skipped() {
                    section.warning { h2 { (heading) } @for line in lines { p { (line) } } }
                }
                @for note in &report.notes { p.quiet { (plain(note)) } }
            }
        }
    };
    page.into_string()
}

fn section(report: &Report, limit: &Limit) -> Markup {
    let has_peaks = limit.clients.is_some() && !limit.peaks.is_empty();
    html! {
        section {
            h2 { (plain(&limit.name)) @if limit.shadow { " " small.shadow { "in shadow" } } }
            p.quiet { (plain(&limit.admits)) }
            @for finding in limit.findings(report.step_seconds) { p { (finding) } }
            @for note in &limit.notes { p.delayed { "Note: " (plain(note)) "." } }
            div.pair {
                div {
                    h3 { "Its requests in each " (duration(report.step_seconds)) }
                    (plots::traffic(report, &limit.timeline, limit.shadow, if has_peaks { plots::HALF } else { plots::WIDE }))
                }
                @if has_peaks { div { h3 { "Each client's peak against the limit, busiest first" } (plots::peaks(limit)) } }
            }
            (table(&limit.table()))
        }
    }
}

fn table(Table { headings, rows }: &Table) -> Markup {
    html! {
        @if !rows.is_empty() {
            div.scrolls { table {
                tr { @for heading in headings { th { (heading) } } }
                @for row in rows { tr { @for cell in row { td { (cell) } } } }
            } }
        }
    }
}
