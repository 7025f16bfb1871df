//! The report's plots, as SVG.

use maud::{Markup, html};

use super::{
    report::{Limit, Report, Step, Time, load},
    wording::{number, plain, so_many},
};

pub(super) const WIDE: f64 = 1_040.0;
pub(super) const HALF: f64 = 510.0;
const HEIGHT: f64 = 200.0;
/// Room for the labels: left, right, top and bottom.
const MARGINS: [f64; 4] = [56.0, 14.0, 10.0, 22.0];

/// Places shares of the plot's width and height, from its lower left corner.
struct Frame(f64);

impl Frame {
    fn x(&self, share: f64) -> f64 {
        (10.0 * (MARGINS[0] + share * (self.0 - MARGINS[0] - MARGINS[1]))).round() / 10.0
    }

    fn y(&self, share: f64) -> f64 {
        (10.0 * (HEIGHT - MARGINS[3] - share * (HEIGHT - MARGINS[2] - MARGINS[3]))).round() / 10.0
    }

    fn draw(
        &self,
        title: &str,
        across: &[(f64, String)],
        up: &[(f64, String)],
        marks: Markup,
    ) -> Markup {
        html! {
            div.scrolls { svg viewBox={ "0 0 " (self.0) " " (HEIGHT) } style={ "min-width:" (0.6 * self.0) "px" } role="img" aria-label=(title) {
                @for (share, label) in up {
                    line.grid x1=(self.x(0.0)) x2=(self.x(1.0)) y1=(self.y(*share)) y2=(self.y(*share)) {}
                    text x=(self.x(0.0) - 6.0) y=(self.y(*share) + 4.0) text-anchor="end" { (label) }
                }
                @for (share, label) in across {
                    @let anchor = if *share == 0.0 { "start" } else if *share == 1.0 { "end" } else { "middle" };
                    text x=(self.x(*share)) y=(HEIGHT - 5.0) text-anchor=(anchor) { (label) }
                }
                (marks)
            } }
        }
    }
}

/// The nearest number above that a person would choose.
pub(super) fn round_up(least: u64) -> u64 {
    let scales = (0..18).map(|power| 10u64.pow(power));
    let round =
        scales.flat_map(|scale| [10, 15, 20, 30, 40, 50, 60, 80].map(|tenths| tenths * scale / 10));
    round.into_iter().find(|round| *round >= least).unwrap_or(least)
}

pub(super) fn traffic(report: &Report, steps: &[Step], is_shadow: bool, width: f64) -> Markup {
    let (frame, step) = (Frame(width), report.step_seconds * 1_000_000);
    let start = report.from.0 - report.from.0 % step;
    let span = ((report.to.0 - start) / step + 1) * step;
    let most =
        2 * round_up(steps.iter().map(|step| step.counts.requests).max().unwrap_or(0).div_ceil(2));
    let up = [0, 1, 2].map(|halves| (halves as f64 / 2.0, number(most * halves / 2)));
    let format = if report.step_seconds < 60 { "%H:%M:%S" } else { "%b %d %H:%M" };
    let least = span / (width / 110.0) as u64;
    let gaps = [1, 2, 5, 10, 30, 60, 300, 600, 1_800, 3_600, 7_200, 21_600, 43_200]
        .map(|seconds| seconds * 1_000_000);
    let gap =
        gaps.into_iter().find(|gap| *gap >= least).unwrap_or(least.next_multiple_of(2 * gaps[12]));
    let tick = |time: u64| {
        ((time - start) as f64 / span as f64, Time(time).stamp().strftime(format).to_string())
    };
    let ticks: Vec<_> = (start.next_multiple_of(gap)..start + span - span / 16)
        .step_by(gap as usize)
        .map(tick)
        .collect();
    let bar_width =
        ((frame.x(1.0) - frame.x(0.0)) * step as f64 / span as f64 * 8.5).round() / 10.0;
    let bars = html! {
        @for Step { time, counts } in steps {
            g {
                title { (time) ": " (so_many(counts.requests, "request")) ", " (number(counts.refused + counts.shadow_refused)) " refused" }
                @let harmed = counts.refused + counts.shadow_refused;
                @let layers = [
                    ("allowed", counts.requests),
                    ("delayed", if counts.delayed > 0 { counts.requests.min(harmed + counts.delayed) } else { 0 }),
                    ("shadow", if counts.shadow_refused > 0 { harmed } else { 0 }),
                    (if is_shadow { "shadow" } else { "refused" }, counts.refused),
                ];
                @for (class, count) in layers.into_iter().filter(|(_, count)| *count > 0) {
                    // A lone refusal must still show.
                    @let top = frame.y(count as f64 / most as f64).min(frame.y(0.0) - 1.5);
                    rect class=(class) x=(frame.x(time.0.saturating_sub(start) as f64 / span as f64)) y=(top)
                        width=(bar_width) height=(format!("{:.1}", frame.y(0.0) - top)) {}
                }
            }
        }
    };
    frame.draw("Requests over time", &ticks, &up, bars)
}

/// Both scales are logarithmic, as a few clients send most of the traffic.
pub(super) fn peaks(limit: &Limit) -> Markup {
    let frame = Frame(HALF);
    let mut loads: Vec<_> =
        limit.peaks.iter().map(|one| (load(one.peak, one.allowance), one.clients)).collect();
    loads.sort_by(|one, other| other.0.total_cmp(&one.0));
    let named =
        || limit.highest_peaks.iter().filter_map(|one| Some((one, one.peak?, one.allowance?)));
    let all_loads = loads
        .iter()
        .map(|(load, _)| *load)
        .chain(named().map(|(_, peak, allowance)| load(peak, allowance)));
    let (low, high) = all_loads
        .fold((-1.0, 0.3), |(low, high), load| (load.log10().min(low), load.log10().max(high)));
    let (low, high): (f64, f64) = (low.floor(), high.ceil());
    let height = |load: f64| (load.log10() - low) / (high - low);
    let clients: u64 = loads.iter().map(|(_, clients)| clients).sum();
    let decades = (clients as f64 + 1.0).log10().ceil();
    let along = |rank: u64| (rank as f64).log10() / decades;

    let (mut path, mut rank) = (format!("M{},{}", frame.x(0.0), frame.y(0.0)), 1);
    for (load, clients) in loads {
        rank += clients;
        path += &format!("V{}H{}", frame.y(height(load)), frame.x(along(rank)));
    }
    let power = |power: i32| 10f64.powi(power);
    let up: Vec<_> = (low as i32..=high as i32)
        .map(|at| (height(power(at)), format!("{}%", power(at + 2))))
        .collect();
    let across: Vec<_> =
        (0..=decades as u32).map(|at| (along(10u64.pow(at)), number(10u64.pow(at)))).collect();
    let marks = html! {
        path.curve d={ (path) "V" (frame.y(0.0)) } {}
        line.limit x1=(frame.x(0.0)) x2=(frame.x(1.0)) y1=(frame.y(height(1.0))) y2=(frame.y(height(1.0))) {}
        text.refused x=(frame.x(1.0)) y=(frame.y(height(1.0)) - 5.0) text-anchor="end" { "the limit" }
        @for (rank, (one, peak, allowance)) in (1..).zip(named()) {
            circle class=(if one.refused > 0 { "refused" } else { "allowed" }) r="3.5"
                cx=(frame.x(along(rank))) cy=(frame.y(height(load(peak, allowance)))) {
                title { (plain(&one.client)) ": " (number(peak.into())) " against " (number(allowance.into())) }
            }
        }
    };
    frame.draw("Each client's peak against the limit", &across, &up, marks)
}
