//! Line charts, one above the other, in one SVG.

use std::ops::Range;

const COLOURS: [&str; 4] = ["#999999", "#e69f00", "#cc79a7", "#0072b2"];
const LEFT: f64 = 60.0;
const WIDTH: f64 = 650.0;
const HEIGHT: f64 = 170.0;
const BETWEEN_CHARTS: f64 = 240.0;

pub(super) struct Chart {
    pub(super) title: &'static str,
    /// The top of its scale. Greater values are drawn there.
    pub(super) most: f64,
    pub(super) lines: Vec<Vec<(f64, f64)>>,
}

fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    format!("<text x='{x:.0}' y='{y:.0}' {style}>{words}</text>\n")
}

/// The charts share their lines' `names`, the `ticks` of an axis that starts at 0, and a shaded `band` of that axis.
pub(super) fn svg(
    names: &[&str],
    charts: &[Chart],
    ticks: &[(f64, String)],
    band: Option<(Range<f64>, &str)>,
) -> String {
    let x = |value: f64| LEFT + WIDTH * value / ticks.last().map_or(1.0, |(last, _)| *last);
    let height = 20.0 + BETWEEN_CHARTS * charts.len() as f64;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 760 {height}' font-family='sans-serif' font-size='12'>\n"
    );
    svg += &format!("<rect width='760' height='{height}' fill='white'/>\n");
    for (nth, chart) in charts.iter().enumerate() {
        let top = 60.0 + BETWEEN_CHARTS * nth as f64;
        let y = |value: f64| top + HEIGHT * (1.0 - (value / chart.most).min(1.0));
        if let Some((range, name)) = &band {
            let (from, to) = (x(range.start), x(range.end));
            svg += &format!(
                "<rect x='{from:.0}' y='{top}' width='{:.0}' height='{HEIGHT}' fill='#f3f3f3'/>\n",
                to - from
            );
            svg += &text(from + 6.0, top + 14.0, "fill='#666'", name);
        }
        svg += &text(LEFT, top - 12.0, "font-weight='bold'", chart.title);
        for value in (0..=5).map(|step| chart.most * f64::from(step) / 5.0) {
            svg += &format!("<path d='M{LEFT} {:.0}h{WIDTH}' stroke='#ddd'/>\n", y(value));
            svg += &text(LEFT - 6.0, y(value) + 4.0, "text-anchor='end'", &value.to_string());
        }
        for (value, label) in ticks {
            svg += &text(x(*value), top + HEIGHT + 16.0, "text-anchor='middle'", label);
        }
        for (line, colour) in chart.lines.iter().zip(COLOURS) {
            let points: String =
                line.iter().map(|point| format!("{:.0},{:.0} ", x(point.0), y(point.1))).collect();
            svg += &format!(
                "<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='2'/>\n"
            );
        }
    }
    for (nth, (name, colour)) in names.iter().zip(COLOURS).enumerate() {
        let style = format!("fill='{colour}' font-size='14' font-weight='bold'");
        svg += &text(LEFT + 170.0 * nth as f64, 20.0, &style, &format!("— {name}"));
    }
    svg + "</svg>\n"
}
