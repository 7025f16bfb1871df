//! Lines that follow an nginx `log_format`.

use std::borrow::Cow;

use anyhow::{bail, ensure};

use super::{
    Entry,
    fields::{Cause, Gatherer, Meaning, Part, Wanted},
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
        let mut rest =
            line.strip_prefix(&*self.start).ok_or("it does not start as the format does")?;
        for (nth, field) in self.fields.iter().enumerate() {
            let Some((length, after)) = field.end_in(rest) else {
                if nth + 1 < self.required || nth + 1 == self.required && rest.is_empty() {
                    return Err(format!("it stops fitting the format at ${}", field.name).into());
                }
                // The last field of a shorter line has only the quote, if any, after it.
                let value = match field.then.first() {
                    Some(b'"') => rest.strip_suffix(b"\"").filter(|value| !value.contains(&b'"')),
                    _ => rest.split(|byte| *byte == b' ').next(),
                };
                return value.map_or(Ok(()), |value| field.give(value, gatherer, entry));
            };
            field.give(&rest[..length], gatherer, entry)?;
            rest = &rest[after..];
        }
        Ok(())
    }
}

impl Field {
    #[inline]
    fn give(
        &self,
        value: &[u8],
        gatherer: &mut Gatherer<'_>,
        entry: &mut Entry,
    ) -> Result<(), Cause> {
        if self.meaning.is_nothing() {
            Ok(())
        } else {
            gatherer.take(&self.meaning, &unescaped(value), entry)
        }
    }

    /// Where its value ends, and where the next begins.
    #[inline]
    fn end_in(&self, text: &[u8]) -> Option<(usize, usize)> {
        let Some(&first) = self.then.first() else { return Some((text.len(), text.len())) };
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
            if !is_inside && self.then.iter().eq(text[at..].iter().take(self.then.len())) {
                return Some((at, at + self.then.len()));
            }
        }
    }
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
