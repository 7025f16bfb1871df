//! A report for the terminal.

use std::io::{self, Write};

use comfy_table::{CellAlignment, presets};

use super::{
    Report,
    wording::{Table, number, percent, plain, so_many},
};

pub(crate) fn print(report: &Report, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{} on {}\n", plain(&report.policy), report.scope())?;
    let counts = report.counts;
    for (what, count, is_shown) in [
        ("allowed", report.allowed, true),
        ("of those, after a delay", counts.delayed, false),
        ("of those, refused in shadow", counts.shadow_refused, false),
        ("refused", counts.refused, true),
    ] {
        if is_shown || count > 0 {
            let width = number(counts.requests).len();
            writeln!(
                out,
                "  {:>width$}  {what} ({})",
                number(count),
                percent(count, counts.requests)
            )?;
        }
    }

    for limit in report.limits.iter().filter(|limit| limit.not_exercised.is_none()) {
        writeln!(
            out,
            "\n{}{}",
            plain(&limit.name),
            if limit.shadow { " (in shadow)" } else { "" }
        )?;
        let notes = limit.notes.iter().map(|note| format!("Note: {}.", plain(note)));
        for line in [plain(&limit.admits)]
            .into_iter()
            .chain(limit.findings(report.step_seconds))
            .chain(notes)
        {
            writeln!(out, "  {line}")?;
        }
        print_table(&limit.table(), out)?;
    }

    let unexercised = report
        .limits
        .iter()
        .filter_map(|limit| Some(format!("{}: {}", limit.name, limit.not_exercised.as_ref()?)));
    print_list("Limits that this log cannot exercise", unexercised, out)?;
    if let Some(against) = &report.against {
        writeln!(
            out,
            "\nAgainst {}, which refuses {}",
            plain(&against.policy),
            so_many(against.refused, "request")
        )?;
        for (sentence, table) in against.changes() {
            writeln!(out, "  {sentence}")?;
            print_table(&table, out)?;
        }
    }
    if let Some((heading, lines)) = report.skipped() {
        print_list(&heading, lines, out)?;
    }
    print_list("Notes", report.notes.iter().cloned(), out)
}

fn print_list(
    heading: &str,
    lines: impl IntoIterator<Item = String>,
    out: &mut impl Write,
) -> io::Result<()> {
    let lines: String = lines.into_iter().map(|line| format!("  {}\n", plain(&line))).collect();
    if lines.is_empty() { Ok(()) } else { write!(out, "\n{heading}\n{lines}") }
}

fn print_table(Table { headings, rows }: &Table, out: &mut impl Write) -> io::Result<()> {
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING).set_header(headings).add_rows(rows);
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
        .lines()
        .filter(|_| !rows.is_empty())
        .try_for_each(|line| writeln!(out, "   {}", line.trim_end()))
}
