//! Lookup tables, written inline or kept in a CSV file.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::{
    address::{Networks, parse_network},
    fields::after_scheme,
    value::{Form, Value},
};

/// What to tell the author of a table that [lacks rows](Table::lacks_rows).
pub(crate) const HOW_TO_EMPTY: &str =
    "export it again, or if it is meant to be empty, add the line `# empty`";

#[derive(Debug, Default)]
pub(crate) struct Table {
    by_text: HashMap<Box<str>, Box<str>>,
    by_network: Networks<Box<str>>,
    pub(crate) has_header: bool,
    /// Its file has no rows and does not say that it is meant so, as after an export that failed.
    pub(crate) lacks_rows: bool,
    /// It is looked up by `Authorization`, so a row with a bare token stands for `Bearer TOKEN` too.
    pub(crate) holds_bearer_tokens: bool,
}

/// The same key already maps to something else.
pub(crate) struct Conflict;

impl Table {
    /// `form` is that of the values that will be looked up.
    pub(crate) fn insert(&mut self, form: Form, key: &str, value: &str) -> Result<(), Conflict> {
        if let Some(network) = parse_network(key).filter(|_| form.may_be_ip()) {
            *self.by_network.entry(network) = value.into();
        }
        match self.by_text.entry(form.normalise(key.into()).into()) {
            Entry::Occupied(known) if **known.get() != *value => Err(Conflict),
            entry => {
                entry.or_insert_with(|| value.into());
                Ok(())
            }
        }
    }

    #[inline]
    pub(crate) fn get(&self, key: &Value<'_>) -> Option<&str> {
        let found = match key {
            Value::Ip(ip) => self.by_network.find(*ip),
            _ => key.find_in_text(|text| self.by_text.get(text).or_else(|| self.by_token(text))),
        };
        found.map(|value| &**value)
    }

    #[expect(clippy::borrowed_box, reason = "it is what the map holds")]
    fn by_token(&self, line: &str) -> Option<&Box<str>> {
        if !self.holds_bearer_tokens {
            return None;
        }
        let mut tokens = line.split(',').filter_map(|one| after_scheme(one, "Bearer"));
        tokens.find_map(|token| {
            self.by_text.get(token).or_else(|| self.by_text.get(&*format!("Bearer {token}")))
        })
    }

    /// Reads two columns as a spreadsheet or a person saves them. `names` are the attribute
    /// and its sources, which a header row may use. Errors name a line and never a key, which may
    /// be secret.
    pub(crate) fn from_csv(text: &str, form: Form, names: &[&str]) -> Result<Self, String> {
        let mut table = Self::default();
        let (mut title, mut has_begun, mut is_swapped) = (None, false, false);
        let incomplete = |line| format!("line {line} needs both a key and a value");
        for row in rows(text, delimiter(text)) {
            let row = row.map_err(|error| error.to_string())?;
            let line = row.position().map_or(0, csv::Position::line);
            match cells(&row)[..] {
                [] => {}
                [.., last] if last.contains(['\n', '\r']) => {
                    return Err(format!("line {line} opens a quote that it does not close"));
                }
                [_] if !has_begun => title = title.or(Some(line)),
                [_] => return Err(incomplete(line)),
                [first, second]
                    if !has_begun
                        && (is_header([first, second], names)
                            || has_keys_second([first, second], names)) =>
                {
                    is_swapped = has_keys_second([first, second], names)
                        || names_one_of(first, &names[..1])
                            && !names_one_of(second, &names[..1])
                            && is_header([second, first], names);
                    (title, has_begun, table.has_header) = (None, true, true);
                }
                [first, second] => {
                    // With no header below it, a "title" is more likely a row that was mistyped.
                    title.map_or(Ok(()), |line| Err(incomplete(line)))?;
                    has_begun = true;
                    let (key, value) = if is_swapped { (second, first) } else { (first, second) };
                    table.insert(form, key, value).map_err(|Conflict| {
                        format!("line {line} gives another value for a key of an earlier line")
                    })?;
                }
                ref more => {
                    let found = more.len();
                    return Err(format!(
                        "line {line} has {found} cells; keep only a key and a value"
                    ));
                }
            }
        }
        if table.by_text.is_empty() && text.lines().any(is_empty_mark) {
            return Ok(table);
        }
        if !has_begun {
            return Err("no line has a key and a value, separated by a comma".to_owned());
        }
        table.lacks_rows = table.by_text.is_empty();
        Ok(table)
    }

    pub(crate) fn values(&self) -> impl ExactSizeIterator<Item = &str> {
        self.by_text.values().map(|value| &**value)
    }
}

/// The line `# empty`, which a spreadsheet may have padded with empty cells.
fn is_empty_mark(line: &str) -> bool {
    let comment = line.trim_start_matches('\u{feff}').trim_start().strip_prefix('#');
    comment.is_some_and(|comment| {
        comment.trim_matches([' ', '\t', ',', ';', '|']).eq_ignore_ascii_case("empty")
    })
}

fn rows(text: &str, delimiter: u8) -> csv::StringRecordsIntoIter<&[u8]> {
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).flexible(true).delimiter(delimiter).trim(csv::Trim::All);
    reader.from_reader(text.as_bytes()).into_records()
}

/// Spreadsheets pad rows with empty cells on either side.
fn cells(row: &csv::StringRecord) -> Vec<&str> {
    let cells: Vec<&str> = row.iter().filter(|cell| !cell.is_empty()).collect();
    let is_comment =
        cells.first().is_some_and(|cell| cell.starts_with('#') || cell.starts_with("sep="));
    if is_comment { Vec::new() } else { cells }
}

/// The separator that gives the most rows of two cells near the top.
fn delimiter(text: &str) -> u8 {
    let pairs = |&delimiter: &u8| {
        rows(text, delimiter).take(100).flatten().filter(|row| cells(row).len() == 2).count()
    };
    // On a tie the last wins.
    b"|\t;,".iter().copied().max_by_key(pairs).unwrap_or(b',')
}

/// A header row read as data would make a word like `key` a valid API key, so this matters.
fn is_header([key, value]: [&str; 2], names: &[&str]) -> bool {
    const KEY_COLUMNS: &[&str] = &[
        "key", "apikey", "token", "secret", "from", "id", "name", "user", "userid", "username",
        "ip", "cidr",
    ];
    const KEY_COLUMNS_IN_CHINESE: &[&str] =
        &["密钥", "秘钥", "密鑰", "金鑰", "令牌", "用户", "用户名", "账号", "地址"];
    let last_word = key.rsplit_once(' ').map_or(key, |(_, last)| last);
    let heads_the_keys = names_one_of(key, names)
        || names_one_of(last_word, KEY_COLUMNS)
        || key.ends_with("_id")
        || KEY_COLUMNS_IN_CHINESE.iter().any(|word| key.ends_with(word));
    // `user` is a likely value as well as a likely heading, but only a key has digits in it.
    let heads_the_values = names_one_of(value, names) || names_one_of(value, &["value"]);
    heads_the_keys || heads_the_values && !key.contains(|c: char| c.is_ascii_digit())
}

/// Read the wrong way round, such a table would take names for keys, and show the keys as names.
fn has_keys_second([first, second]: [&str; 2], names: &[&str]) -> bool {
    let (own, sources) = names.split_at(1);
    let holds_credentials = sources.iter().any(|source| crate::secrecy::is_secret_name(source));
    let heads_the_keys = |cell: &str| {
        let last_word = cell.rsplit([' ', '_', '-']).next().unwrap_or(cell);
        let is_a_credential = names_one_of(last_word, &["key", "apikey", "token", "secret"])
            || cell.ends_with("密钥");
        !names_one_of(cell, own)
            && (names_one_of(cell, sources) || holds_credentials && is_a_credential)
    };
    heads_the_keys(second)
        && !heads_the_keys(first)
        && !first.contains(|letter: char| letter.is_ascii_digit())
}

/// `API key` names `header.x-api-key`.
fn names_one_of(cell: &str, names: &[&str]) -> bool {
    let letters = |text: &str| text.replace(|c: char| !c.is_alphanumeric(), "").to_lowercase();
    names.iter().any(|name| {
        let short = name.rsplit('.').next().unwrap_or(name);
        [name, short, short.trim_start_matches("x-")].map(letters).contains(&letters(cell))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<String>, String> {
        let table = Table::from_csv(text, Form::Text, &["user", "header.x-api-key"])?;
        let mut rows: Vec<_> =
            table.by_text.iter().map(|(key, to)| format!("{key}={to}")).collect();
        rows.sort();
        Ok(rows)
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        for text in [
            "k-1,ann\nk-2,bo",
            "\u{feff}key,user\r\nk-1,ann\r\nk-2,bo\r\n",
            "X-API-Key;User\nk-1;ann\nk-2;bo\n;\n",
            "sep=;\nAPI key;Customer\nk-1;ann\nk-2;bo",
            "Our keys,,\n,,\nPartner Key,USER,\n k-1 , ann ,\n\n\"k-2\",\"bo\",\n",
            "Credential,User\nk-1,ann\nk-2,bo",
            "Customer Key,Customer\nk-1,ann\n#k-3,gone\nk-2,bo",
            "user,api_key\nann,k-1\nbo,k-2",
            "username,token\nann,k-1\nbo,k-2",
            "Customer,API Key\nann,k-1\nbo,k-2",
            "name,key\nann,k-1\nbo,k-2",
            "user_id,api_key\nann,k-1\nbo,k-2",
            "客户,密钥\nann,k-1\nbo,k-2",
            "API 密钥,客户\nk-1,ann\nk-2,bo",
            "# keys, by owner\n\tk-1\tann\n\tk-2\tbo\n\tk-2\tbo\n",
        ] {
            assert_eq!(read(text).unwrap(), ["k-1=ann", "k-2=bo"], "{text:?}");
        }
    }

    #[test]
    fn a_first_row_of_data_is_not_taken_for_a_header() {
        assert_eq!(read("k-1,user").unwrap(), ["k-1=user"]);
        assert_eq!(read("alice_key,alice").unwrap(), ["alice_key=alice"]);
    }

    #[test]
    fn mistakes_name_the_line_and_not_the_key() {
        for (text, error) in [
            ("k-1,ann\nk-1,bo", "line 2 gives another value for a key of an earlier line"),
            ("k-1,ann\nk-2", "line 2 needs both a key and a value"),
            ("k-1;ann\nk-2,bo\nk-3,cy", "line 1 needs both a key and a value"),
            ("k-1,\"ann\nk-2,bo", "line 1 opens a quote that it does not close"),
            ("k-1,ann,paid", "line 1 has 3 cells; keep only a key and a value"),
            ("", "no line has a key and a value, separated by a comma"),
        ] {
            assert_eq!(read(text).unwrap_err(), error);
        }
    }
}
