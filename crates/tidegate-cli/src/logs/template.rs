//! Lines that follow an nginx `log_format`.

use std::borrow::Cow;

use anyhow::{bail, ensure};

use super::{
    Entry,
    fields::{Meaning, Part, Wanted},
    gatherer::{Cause, Gatherer},
};

#[derive(Clone)]
pub(super) struct Template {
    start: Vec<u8>,
    fields: Vec<Field>,
    /// A line may end, or go on in another way, after this many fields.
    required: usize,
}

#[derive(Clone)]
struct Field {
    name: String,
    meaning: Meaning,
    /// The text up to the next field.
    then: Vec<u8>,
    /// How many spaces its value holds, whatever comes after.
    spaces: usize,
}

impl Template {
    /// The fields from the one named `optional` on may be missing.
    pub(super) fn new(format: &str, optional: &str, wanted: &Wanted<'_>) -> anyhow::Result<Self> {
        let mut pieces = format.trim().split('$');
        let start = pieces.next().unwrap_or_default().into();
        let field = |piece: &str| {
            let end = piece.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
            let braced = piece.strip_prefix('{').and_then(|rest| rest.split_once('}'));
            let (name, then) = braced.unwrap_or(piece.split_at(end.unwrap_or(piece.len())));
            ensure!(!name.is_empty(), "the log format has a `$` with no name after it");
            let spaces = match name {
                "time_local" => 1,
                "request" => 2,
                _ => 0,
            };
            Ok(Field {
                name: name.into(),
                meaning: wanted.meaning(name),
                then: then.into(),
                spaces,
            })
        };
        let mut fields: Vec<Field> = pieces.map(field).collect::<Result<_, _>>()?;
        if let Some([one, next]) = fields.array_windows().find(|[one, _]| one.then.is_empty()) {
            bail!(
                "the log format has nothing between ${} and ${}, so they cannot be told apart",
                one.name,
                next.name
            );
        }
        ensure!(
            fields
                .iter()
                .any(|field| matches!(field.meaning.part, Some((Part::Logged | Part::Started, _)))),
            "the log format has no time: $time_local, $time_iso8601 or $msec. Put it in single quotes, so that the shell leaves each `$` alone"
        );
        let required =
            fields.iter().position(|field| field.name == optional).unwrap_or(fields.len());
        // Optional fields that nothing reads need not be looked for. The address is known by then.
        while fields.len() > required
            && fields.last().is_some_and(|last| !last.meaning.gives_attributes())
        {
            fields.pop();
        }
        Ok(Self { start, fields, required })
    }

    #[inline]
    pub(super) fn parse(
        &self,
        line: &[u8],
        gatherer: &mut Gatherer<'_>,
        entry: &mut Entry,
    ) -> Result<(), Cause> {
        let mut rest = after(line, &self.start).ok_or("it does not start as the format does")?;
        for (nth, field) in self.fields.iter().enumerate() {
            // Where a line may stop, the value ends at its quote or space, whatever comes after.
            let may_be_last = nth + 1 >= self.required;
            let end =
                if may_be_last { &field.then[..field.then.len().min(1)] } else { &field.then };
            let length = match field.length_in(rest, end) {
                Some(length) => length,
                None if may_be_last && end == b" " && !rest.is_empty() => rest.len(),
                None if nth >= self.required => break,
                None => {
                    return Err(format!("it stops fitting the format at ${}", field.name).into());
                }
            };
            if length < 2 && field.name == "remote_addr" {
                return Err("its client is not an IP address".into());
            }
            if !field.meaning.is_nothing() {
                gatherer.take(&field.meaning, &unescaped(&rest[..length]), entry)?;
            }
            let Some(next) = after(&rest[length..], &field.then) else { break };
            rest = next;
        }
        Ok(())
    }
}

impl Field {
    /// How long its value is, if `end` follows it.
    #[inline]
    fn length_in(&self, text: &[u8], end: &[u8]) -> Option<usize> {
        let Some(&first) = end.first() else { return Some(text.len()) };
        let (mut from, mut spaces) = (0, if first == b' ' { self.spaces } else { 0 });
        loop {
            let at = from + memchr::memchr(first, &text[from..])?;
            from = at + 1;
            let is_inside = match first {
                b'"' => text[..at].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1,
                b' ' if spaces > 0 => {
                    spaces -= 1;
                    true
                }
                // A list, of addresses or of what each upstream that was tried did.
                b' ' => {
                    text[..at].ends_with(b",")
                        || text[at..].starts_with(b" : ")
                        || text[..at].ends_with(b" :")
                }
                _ => false,
            };
            if !is_inside && after(&text[at..], end).is_some() {
                return Some(at);
            }
        }
    }
}

/// As `strip_prefix`, without a call to compare what is nearly always a byte or two, or none.
#[inline]
fn after<'a>(text: &'a [u8], start: &[u8]) -> Option<&'a [u8]> {
    text.get(start.len()..).filter(|_| start.iter().zip(text).all(|(one, other)| one == other))
}

/// Undoes the escapes of nginx and Apache.
#[inline]
fn unescaped(value: &[u8]) -> Cow<'_, [u8]> {
    if memchr::memchr(b'\\', value).is_none() {
        return value.into();
    }
    let (mut plain, mut rest) = (Vec::new(), value);
    loop {
        let hex = |digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
        let (byte, length) = match rest {
            [] => return plain.into(),
            [b'\\', b'x', _, _, ..] => hex(&rest[2..4]).map_or((b'\\', 1), |byte| (byte, 4)),
            [b'\\', same @ (b'"' | b'\\' | b'/'), ..] => (*same, 2),
            [byte, ..] => (*byte, 1),
        };
        plain.push(byte);
        rest = &rest[length..];
    }
}
