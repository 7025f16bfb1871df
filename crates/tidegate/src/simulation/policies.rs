//! Random policies. Each has four limits that the audit knows, among others that combine any settings.

use super::Dice;
use crate::Policy;

pub(super) const METER: u64 = 1_000_000;
/// What the limit `quota` admits for each user in a run.
pub(super) const QUOTA: u64 = 9;
/// What the limit `permits` admits at once for each user.
pub(super) const PERMITS: u64 = 2;
/// The time between turns at the limit `pace`, in microseconds.
pub(super) const PACE: u64 = 200_000;
/// The longest that any limit lets a request wait for a permit, in microseconds.
pub(super) const MAX_WAIT: u64 = 1_000_000;

/// `meter` never refuses, so what it has counted is what the admitted requests cost.
const AUDITED: &str = "
  - {name: meter, key: user, rate: 1000000/year, match: {metered: yes}}
  - {name: quota, key: user, rate: 9/year, cost: 1, match: {path: /quota}}
  - {name: permits, key: user, concurrency: 2, cost: 1, hold: 1h, queue: 3, max_wait: 1s, match: {work: yes}}
  - {name: pace, rate: 5/s, algorithm: leaky_bucket, queue: 10, cost: 1, match: {path: /pace}}
";

const RATE_SETTINGS: [&str; 20] = [
    "algorithm: fixed_window",
    "algorithm: sliding_window",
    "algorithm: sliding_log",
    "algorithm: leaky_bucket, queue: 6",
    "queue: 12",
    "burst: 2",
    "charge_refused: true",
    "quota_mode: true",
    "quota_mode: true, queue: 12",
    "count: errors",
    "warm_up: 3s",
    "adapt: {floor: 1/s, errors: 10%, queue: 3}",
    "ban: {after: 2, within: 5s, for: 2s}",
    "sync: local",
    "sync: lease",
    "shards: 2",
    "on_store_error: deny",
    "on_store_error: allow",
    "overrides: [{match: {path: /pace}, rate: 7/s}]",
    "overrides: [{match: {user: bob}, unlimited: true}]",
];

const ANY_SETTINGS: [&str; 9] = [
    "shadow: true",
    "fair_by: path",
    "fair_by: [user, work], overrides: [{match: {user: ann}, weight: 3}]",
    "cost: 1",
    "match: {work: yes}",
    "except: {user: ann}",
    "on_missing: deny",
    "on_missing: shared",
    "reserve: {match: {user: ann}, share: 40%}",
];

fn limit(dice: &mut Dice, nth: u64) -> String {
    let mut settings = vec![format!("name: l{nth}")];
    let key = dice.pick(&["", "key: user", "key: user", "key: team"]);
    settings.extend((!key.is_empty()).then(|| key.to_owned()));
    match dice.below(8) {
        0 => settings.push("breaker: {min_calls: 2, open_for: 1s}".into()),
        1 => settings.push("concurrency: {min: 1, max: 3}".into()),
        2 => settings.push(format!("concurrency: {}, hold: 1h, max_wait: 1s", 1 + dice.below(4))),
        _ => {
            settings.push(format!("rate: {}/s", dice.pick(&[2, 3, 6, 40])));
            settings.extend((0..dice.below(3)).map(|_| dice.pick(&RATE_SETTINGS).to_owned()));
        }
    }
    settings.extend((0..dice.below(3)).map(|_| dice.pick(&ANY_SETTINGS).to_owned()));
    let has = |name| settings.iter().any(|setting| setting.contains(name));
    if has("fair_by") && !has("max_wait") {
        settings.push("max_wait: 1s".into());
    }
    if nth > 0 && dice.one_in(8) {
        settings.push("replaces: l0".into());
    }
    format!("  - {{{}}}\n", settings.join(", "))
}

/// Draws until the settings go together.
pub(super) fn policy(dice: &mut Dice) -> (String, Policy) {
    loop {
        let mut text = format!("limits:{AUDITED}");
        text.extend((0..dice.below(4)).map(|nth| limit(dice, nth)));
        if dice.one_in(6) {
            text += "  - {name: first, rate: 1/s, queue: 2, quota_mode: true}\n";
            text += "  - {name: second, rate: 50/s, quota_mode: true}\n";
        }
        if let Ok(policy) = text.parse() {
            return (text, policy);
        }
    }
}
