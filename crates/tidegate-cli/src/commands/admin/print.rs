//! The admin API's answers, for a terminal.

use std::{
    io::{self, Write},
    time::Duration,
};

use serde_json::Value;

/// Keys come from clients, and must not reach the terminal as anything but text.
fn text(value: &Value) -> String {
    let escape = |letter: char| {
        if letter.is_control() { letter.escape_default().to_string() } else { letter.into() }
    };
    value.as_str().map_or_else(|| value.to_string(), |text| text.chars().map(escape).collect())
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn time(millis: &Value) -> String {
    humantime::format_duration(Duration::from_secs(millis.as_u64().unwrap_or(0).div_ceil(1_000)))
        .to_string()
}

fn name(of: &Value) -> String {
    if of["key"] == "" { "the shared counter".into() } else { text(&of["key"]) }
}

fn standing(key: &Value) -> String {
    let left = match &key["capacity"] {
        Value::Null => {
            key["allowance"].as_str().unwrap_or("unknown while Redis is down").to_owned()
        }
        capacity if key["reset_ms"] == 0 => format!("{} of {capacity} left", key["remaining"]),
        capacity => {
            format!("{} of {capacity} left, whole in {}", key["remaining"], time(&key["reset_ms"]))
        }
    };
    if key["banned_ms"].is_null() {
        left
    } else {
        format!("banned for {}; {left}", time(&key["banned_ms"]))
    }
}

fn control(control: &Value) -> String {
    let (effect, limit) = (&control["effect"], text(&control["limit"]));
    let what = match effect["kind"].as_str() {
        Some("shadow") => format!("{limit} is in shadow"),
        Some("ban") => format!("{limit}: {} is banned", name(control)),
        _ => {
            let numbers = effect["to"].as_object().into_iter().flatten();
            let numbers: Vec<_> =
                numbers
                    .map(|(name, value)| {
                        if *value == true {
                            name.clone()
                        } else {
                            format!("{name} {}", text(value))
                        }
                    })
                    .collect();
            format!("{limit}: {} gets {}", name(control), numbers.join(", "))
        }
    };
    format!("{what} until {}", text(&control["until"]))
}

pub(super) fn outcome(action: &str, answer: &Value, out: &mut impl Write) -> io::Result<()> {
    for one in items(&answer["controls"]) {
        writeln!(
            out,
            "{}{}",
            if matches!(action, "lift" | "unban") { "Lifted: " } else { "" },
            control(one)
        )?;
    }
    for key in items(&answer["keys"]) {
        writeln!(out, "{}: {}: {}", text(&key["limit"]), name(key), standing(key))?;
        if !key["capacity"].is_null() && action != "ban" {
            writeln!(out, "  It gets {}.", text(&key["allowance"]))?;
        }
    }
    Ok(())
}

pub(super) fn status(status: &Value, out: &mut impl Write) -> io::Result<()> {
    let (policy, redis) = (&status["policy"], &status["redis"]);
    writeln!(out, "Policy {}, version {}", text(&policy["file"]), text(&policy["version"]))?;
    if !policy["reload_error"].is_null() {
        writeln!(out, "THE LAST RELOAD FAILED: {}", text(&policy["reload_error"]))?;
    }
    if status["failed_saves"] != 0 {
        writeln!(
            out,
            "SAVES OF THE STATE FILE HAVE FAILED: {}. The server's log says why.",
            status["failed_saves"]
        )?;
    }
    for fresh in status["fresh_starts"].as_array().into_iter().flatten() {
        let [limit, time, reason] = ["limit", "time", "reason"].map(|field| text(&fresh[field]));
        writeln!(out, "The usage of `{limit}` started fresh at {time}: {reason}")?;
    }
    match redis {
        Value::Null => writeln!(out, "{} keys in memory", status["memory"]["keys"])?,
        _ if redis["trouble"].is_null() => {
            writeln!(out, "Redis is up; nodes: {}. The counts are this node's.", redis["nodes"])?
        }
        _ => writeln!(out, "REDIS IS DOWN: {}", text(&redis["trouble"]))?,
    }
    items(&status["controls"]).iter().try_for_each(|one| writeln!(out, "{}", control(one)))?;
    for limit in items(&status["limits"]) {
        let refused = if limit["shadow"] == true { "refused in shadow" } else { "refused" };
        write!(out, "\n{}: ", text(&limit["name"]))?;
        match limit["has_matched"] == true {
            true => write!(out, "{} allowed, {} {refused}", limit["allowed"], limit["refused"])?,
            false => write!(out, "has not matched since the server started")?,
        }
        let more = [
            ("missing_key", "had no key"),
            ("unheard", "not reported by their gateway"),
            ("in_flight", "in flight"),
            ("waiting", "waiting"),
            ("open_breakers", "open"),
        ];
        for (field, words) in more.into_iter().filter(|(field, _)| limit[field].as_u64() > Some(0))
        {
            write!(out, ", {} {words}", limit[field])?;
        }
        if let Some(concurrency) = limit["concurrency"].as_u64() {
            write!(out, ", limit {concurrency}")?;
        }
        if limit["lacks_signal"] == true {
            write!(out, ", `adapt` has no signal to read")?;
        }
        writeln!(out)?;
        for (list, noun) in [("most_refused", "refused "), ("heaviest", "requests")] {
            for key in items(&limit[list]) {
                // A key that is cut short can be named only by its id.
                let id = if name(key).contains('…') {
                    format!("  --limit {} --key-id {}", text(&limit["name"]), text(&key["key_id"]))
                } else {
                    String::new()
                };
                writeln!(
                    out,
                    "  {:>8} {noun}  {}  ({}){id}",
                    text(&key["count"]),
                    name(key),
                    standing(key)
                )?;
            }
        }
    }
    Ok(())
}
