//! The settings about work in flight: concurrency, breakers, moving rates, reserves, counts and bans.

use tidegate_core::{
    MAX_COUNT, MAX_PERIOD, Micros, Quota, Rate, SECOND,
    control::{BreakerSettings, Thresholds, WHOLE},
};

use super::{Compiler, is_header_name, matcher::Scope};
use crate::{
    clock::micros,
    document::{At, Problem, Scalar},
    policy::{
        limit::{Adapt, Ban, Concurrency, Count, Kind, Reserve, Tier},
        spec::{AdaptSpec, AutoSpec, BanSpec, BreakerSpec, LimitSpec, TextOr},
    },
};

const DEFAULT_HOLD: Micros = 60 * SECOND;
const DEFAULT_AUTO_MAX: u64 = 10_000;
const MAX_STRIKES: u64 = 1_000;

pub(super) fn time(written: &At<Scalar>) -> Result<Micros, Problem> {
    Some(micros(written.duration()?)).filter(|time| (1_000..=MAX_PERIOD).contains(time)).ok_or_else(
        || written.problem("this time is out of range").fix("use one from 1ms to 10 years"),
    )
}

pub(super) fn number(written: &At<Scalar>, least: u64, most: u64) -> Result<u64, Problem> {
    Some(written.count()?).filter(|number| (least..=most).contains(number)).ok_or_else(|| {
        written
            .problem("this number is out of range")
            .fix(format!("use one from {least} to {most}"))
    })
}

pub(super) fn optional<T>(
    written: &Option<At<Scalar>>,
    read: impl Fn(&At<Scalar>) -> Result<T, Problem>,
) -> Result<Option<T>, Problem> {
    written.as_ref().map(read).transpose()
}

fn share(written: &At<Scalar>) -> Result<u64, Problem> {
    written.millionths(1)
}

pub(super) fn permits(written: &At<Scalar>, hold: Micros) -> Result<Tier, Problem> {
    Ok(Tier::of_valid(Quota::permits(number(written, 0, MAX_COUNT)?, hold)))
}

/// Refuses a second kind, and the settings that belong to another kind.
pub(super) fn check_kind(spec: &LimitSpec) -> Result<(), Problem> {
    macro_rules! given {
        ($($setting:ident),+) => {
            [$((stringify!($setting), spec.$setting.as_ref().map(|at| at.span.clone()))),+]
                .into_iter()
                .filter_map(|(name, span)| Some((name, span?)))
        };
    }
    let mut kinds = given!(rate, concurrency, breaker);
    let Some((kind, _)) = kinds.next() else {
        let problem = spec.name.problem(format!("the limit `{}` has no `rate`", &**spec.name));
        return Err(
            problem.fix("add one, such as `rate: 100/s`, or else `concurrency` or `breaker`")
        );
    };
    if let Some((other, span)) = kinds.next() {
        return Err(Problem::new(span, format!("a limit has `{kind}` or `{other}`, not both"))
            .fix("write two limits"));
    }

    let is_auto = spec.concurrency.as_ref().is_some_and(|written| {
        !matches!(written.value, TextOr::Retyped)
            && !matches!(&written.value, TextOr::Text(text) if text != "auto")
    });
    let first_override = spec
        .overrides
        .iter()
        .flatten()
        .find(|one| !is_set(&one.unlimited) && !one.has_only_weight())
        .map(|one| ("overrides", one.span.clone()));
    let of_rates = given!(
        algorithm,
        burst,
        slices,
        timezone,
        count,
        settle_from,
        warm_up,
        adapt,
        shards,
        quota_mode,
        charge_refused
    );
    let of_fleets = given!(sync, headroom, on_store_error).chain(first_override);
    let (kind, misplaced) = match kind {
        "rate" if spec.is_unlimited() => {
            let overrides =
                spec.overrides.iter().flatten().map(|one| ("overrides", one.span.clone()));
            let numbers = given!(hold, queue, max_wait, cost, reserve, ban);
            ("`rate: unlimited`", of_rates.chain(of_fleets).chain(numbers).chain(overrides).next())
        }
        "rate" if is_set(&spec.quota_mode) => ("a rate in `quota_mode`", given!(hold, ban).next()),
        "rate" if is_set(&spec.charge_refused) => {
            ("a rate with `charge_refused`", given!(hold, count, shards).next())
        }
        "rate" => ("a rate", given!(hold).next()),
        "breaker" => (
            "a breaker",
            of_rates
                .chain(of_fleets)
                .chain(given!(hold, queue, max_wait, cost, reserve, ban))
                .next(),
        ),
        _ if is_auto => {
            ("`concurrency: auto`", of_rates.chain(of_fleets).chain(given!(cost)).next())
        }
        _ => ("`concurrency`", of_rates.into_iter().next()),
    };
    misplaced.map_or(Ok(()), |(setting, span)| {
        Err(Problem::new(span, format!("`{setting}` does not apply to {kind}")).fix("remove it"))
    })
}

pub(super) fn is_set(flag: &Option<At<bool>>) -> bool {
    flag.as_ref().is_some_and(|flag| flag.value)
}

pub(super) fn breaker(spec: &BreakerSpec) -> Result<Kind, Problem> {
    Ok(Kind::Breaker(BreakerSettings {
        errors: optional(&spec.errors, share)?.unwrap_or(WHOLE / 2),
        slow: optional(&spec.slow, time)?,
        min_calls: optional(&spec.min_calls, |calls| number(calls, 1, 1_000_000_000))?
            .unwrap_or(20),
        window: optional(&spec.window, time)?.unwrap_or(10 * SECOND),
        open_for: optional(&spec.open_for, time)?.unwrap_or(5 * SECOND),
    }))
}

pub(super) fn ban(spec: &BanSpec) -> Result<Ban, Problem> {
    let (after, within, lasts) =
        (number(&spec.after, 1, MAX_STRIKES)?, time(&spec.within)?, time(&spec.lasts)?);
    // The refusal that does not fit among the strikes is the one that bans.
    Ok(Ban {
        strikes: Tier::of_valid(Quota::tally(after - 1, within)),
        duration: Tier::of_valid(Quota::tally(1, lasts)),
    })
}

pub(super) fn warm_up(written: &At<Scalar>) -> Result<Micros, Problem> {
    time(written)
}

pub(super) fn adapt(spec: &At<AdaptSpec>, rate: Rate) -> Result<Adapt, Problem> {
    let floor: Rate = spec.floor.parse().map_err(|error| spec.floor.problem(error))?;
    let (times, over) = floor.over(rate);
    if times >= over && rate.count() > 0 {
        return Err(spec
            .floor
            .problem(format!("the floor is not below the rate, {rate}"))
            .fix("lower it"));
    }
    let thresholds = Thresholds {
        latency: optional(&spec.latency, time)?,
        errors: optional(&spec.errors, share)?,
        queue: optional(&spec.queue, At::count)?,
        cpu: optional(&spec.cpu, share)?,
        memory: optional(&spec.memory, share)?,
    };
    if thresholds == Thresholds::default() {
        return Err(spec
            .problem("`adapt` watches nothing")
            .fix("add `latency`, `errors`, `queue`, `cpu` or `memory`"));
    }
    Ok(Adapt { floor: (times.min(over), over), thresholds })
}

pub(super) fn settle_from(written: &At<String>) -> Result<String, Problem> {
    let header = written.strip_prefix("header.").filter(|name| is_header_name(name));
    header.map(str::to_ascii_lowercase).ok_or_else(|| {
        written
            .problem("this is not a response header")
            .fix("write one like `header.x-tokens-used`")
    })
}

impl Compiler<'_> {
    pub(super) fn concurrency(
        &self,
        spec: &LimitSpec,
        written: &At<TextOr<AutoSpec>>,
    ) -> Result<(Kind, Tier), Problem> {
        let hold = optional(&spec.hold, time)?.unwrap_or(DEFAULT_HOLD);
        let (most, auto_min) = match &written.value {
            TextOr::Text(text) if text == "auto" => (DEFAULT_AUTO_MAX, Some(1)),
            TextOr::Map(AutoSpec { min, max }) => {
                let min = optional(min, |min| number(min, 1, MAX_COUNT))?.unwrap_or(1);
                (
                    optional(max, |max| number(max, min, MAX_COUNT))?
                        .unwrap_or(DEFAULT_AUTO_MAX.max(min)),
                    Some(min),
                )
            }
            text => {
                let text = match text {
                    TextOr::Text(text) => text,
                    _ => self.document.text().get(written.span.clone()).unwrap_or_default(),
                };
                let count = tidegate_core::parse_count(text).filter(|&count| count <= MAX_COUNT);
                let unreadable = || {
                    written
                        .problem("this is not a number of requests")
                        .fix("write a whole number, `auto`, or `{min: ..., max: ...}`")
                };
                (count.ok_or_else(unreadable)?, None)
            }
        };
        Ok((
            Kind::Concurrency(Concurrency { hold, auto_min }),
            Tier::of_valid(Quota::permits(most, hold)),
        ))
    }

    pub(super) fn reserve(&mut self, spec: &LimitSpec, scope: &Scope) -> Option<Reserve> {
        let spec = spec.reserve.as_ref()?;
        let selects = self.selection(&spec.selects, scope);
        Some(Reserve { selects, share: self.accept(share(&spec.share))? })
    }

    pub(super) fn count(&mut self, spec: &LimitSpec) -> Option<Count> {
        let written = spec.count.as_ref()?;
        self.accept(match &written.value {
            TextOr::Text(text) if text == "errors" => Ok(Count::Errors),
            TextOr::Map(count) if !count.status.items.is_empty() => {
                let status = |status: &At<u16>| {
                    Some(status.value)
                        .filter(|status| (100..600).contains(status))
                        .ok_or_else(|| status.problem("this is not an HTTP status"))
                };
                count.status.items.iter().map(status).collect::<Result<_, _>>().map(Count::Statuses)
            }
            _ => Err(written
                .problem("this does not say what to count")
                .fix("write `errors`, or `{status: [401, 403]}`")),
        })
    }
}
