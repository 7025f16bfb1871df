//! The runs as two charts in one SVG.

use super::{PHASE_SECONDS, Run, load::TIMEOUT};

const COLOURS: [&str; 4] = ["#999999", "#e69f00", "#cc79a7", "#0072b2"];
const LEFT: f64 = 50.0;
const WIDTH: f64 = 690.0;
const HEIGHT: f64 = 170.0;

pub(super) fn svg(runs: &[Run]) -> String {
    let text = |x: f64, y: f64, style: &str, words: &str| {
        format!("<text x='{x:.0}' y='{y:.0}' {style}>{words}</text>\n")
    };
    let seconds = runs.first().map_or(0, |run| run.seconds.len());
    let x = |second: f64| LEFT + WIDTH * second / seconds as f64;
    let mut svg = String::from(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 760 500' font-family='sans-serif' font-size='12'>\n",
    );
    svg += "<rect width='760' height='500' fill='white'/>\n";

    type Figure = fn((f64, Option<std::time::Duration>)) -> Option<f64>;
    let charts: [(_, _, f64, Figure); 2] = [
        ("Requests served a second, within the client's timeout", 60.0, 500.0, |(served, _)| {
            Some(served)
        }),
        ("Their 99th percentile, in ms", 300.0, TIMEOUT.as_millis() as f64 / 2.0, |(_, p99)| {
            Some(p99?.as_secs_f64() * 1e3)
        }),
    ];
    for (title, top, most, figure) in charts {
        let y = |value: f64| top + HEIGHT * (1.0 - (value / most).min(1.0));
        let (from, to) = (x(PHASE_SECONDS as f64), x(2.0 * PHASE_SECONDS as f64));
        svg += &format!(
            "<rect x='{from}' y='{top}' width='{}' height='{HEIGHT}' fill='#f3f3f3'/>\n",
            to - from
        );
        svg += &text(LEFT, top - 12.0, "font-weight='bold'", title);
        svg += &text(from + 6.0, top + 14.0, "fill='#666'", "half the capacity");
        for value in (0..=5).map(|step| most * f64::from(step) / 5.0) {
            svg += &format!("<path d='M{LEFT} {:.0}h{WIDTH}' stroke='#ddd'/>\n", y(value));
            svg += &text(LEFT - 6.0, y(value) + 4.0, "text-anchor='end'", &value.to_string());
        }
        for second in (0..=seconds).step_by(10) {
            svg += &text(
                x(second as f64),
                top + HEIGHT + 16.0,
                "text-anchor='middle'",
                &format!("{second} s"),
            );
        }
        for (run, colour) in runs.iter().zip(COLOURS) {
            let point = |second| {
                Some(format!(
                    "{:.0},{:.0} ",
                    x(second as f64 + 0.5),
                    y(figure(run.over(second..second + 1))?)
                ))
            };
            let points: String = (0..seconds).filter_map(point).collect();
            svg += &format!(
                "<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='2'/>\n"
            );
        }
    }
    for (nth, (run, colour)) in runs.iter().zip(COLOURS).enumerate() {
        svg += &text(
            LEFT + 130.0 * nth as f64,
            20.0,
            &format!("fill='{colour}' font-size='14' font-weight='bold'"),
            &format!("— {}", run.name),
        );
    }
    svg + "</svg>\n"
}
