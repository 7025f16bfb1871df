//! A policy that a command writes, with comments for the person who will keep it.

use std::{collections::BTreeMap, fmt::Write};

use serde::{Serialize, Serializer};
use serde_saphyr::{FlowMap, FlowSeq};

#[derive(Default)]
pub(crate) struct Draft {
    /// Opens the file.
    pub(crate) heading: String,
    pub(crate) notes: Vec<String>,
    /// The rules that are not in it.
    pub(crate) dropped: Vec<String>,
    pub(crate) settings: Settings,
    pub(crate) limits: Vec<Limit>,
}

#[derive(Default, Serialize)]
pub(crate) struct Settings {
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "in_a_row")]
    pub(crate) trusted_proxies: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) client_ip_header: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) ipv6_prefix: Option<u8>,
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "in_a_row")]
    pub(crate) descriptor_limits: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) attributes: BTreeMap<String, FlowMap<BTreeMap<&'static str, String>>>,
}

#[derive(Clone, Default, Serialize)]
pub(crate) struct Limit {
    #[serde(skip)]
    pub(crate) notes: Vec<String>,
    pub(crate) name: String,
    #[serde(
        rename = "match",
        skip_serializing_if = "Vec::is_empty",
        serialize_with = "one_or_list"
    )]
    pub(crate) selects: Vec<Matcher>,
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "one_or_list")]
    pub(crate) except: Vec<Matcher>,
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "in_a_row")]
    pub(crate) key: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) on_missing: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) rate: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) algorithm: Option<&'static str>,
    #[serde(flatten)]
    pub(crate) amounts: Amounts,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) overrides: Vec<FlowMap<Override>>,
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "in_a_row")]
    pub(crate) replaces: Vec<String>,
    #[serde(skip_serializing_if = "is_false")]
    pub(crate) quota_mode: bool,
    #[serde(skip_serializing_if = "is_false")]
    pub(crate) charge_refused: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) sync: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) headroom: Option<String>,
    #[serde(skip_serializing_if = "is_false")]
    pub(crate) shadow: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) fallback: Option<FlowMap<Fallback>>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
pub(crate) struct Amounts {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) burst: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) queue: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) concurrency: Option<u64>,
}

#[derive(Clone, Serialize)]
pub(crate) struct Override {
    #[serde(rename = "match", serialize_with = "one_or_list")]
    pub(crate) selects: Vec<Matcher>,
    #[serde(flatten)]
    pub(crate) amounts: Amounts,
    #[serde(skip_serializing_if = "is_false")]
    pub(crate) unlimited: bool,
}

#[derive(Clone, Serialize)]
pub(crate) struct Fallback {
    pub(crate) status: u16,
}

/// Attributes, each with the values of which it must have one.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Matcher(pub(crate) Vec<(String, Vec<Value>)>);

#[derive(Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub(crate) enum Value {
    /// Text, in which `*` stands for any characters; or a range of addresses.
    Pattern(String),
    Regex {
        regex: String,
    },
}

impl Value {
    /// False only if no text passes both.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        let (Value::Pattern(one), Value::Pattern(other)) = (self, other) else { return true };
        let ends = |text| {
            let mut runs = str::split(text, '*');
            (runs.next().unwrap_or(text), runs.next_back())
        };
        match (ends(one), ends(other)) {
            ((one, None), (other, None)) => one == other,
            ((whole, None), (start, Some(end))) | ((start, Some(end)), (whole, None)) => {
                whole.starts_with(start) && whole.ends_with(end)
            }
            ((start, Some(end)), (other_start, Some(other_end))) => {
                (start.starts_with(other_start) || other_start.starts_with(start))
                    && (end.ends_with(other_end) || other_end.ends_with(end))
            }
        }
    }

    /// That very text, stars and all.
    pub(crate) fn exactly(text: &str) -> Self {
        match text.contains('*') {
            true => Self::Regex { regex: format!("^{}$", regex::escape(text)) },
            false => Self::Pattern(text.to_owned()),
        }
    }
}

impl Serialize for Matcher {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Values<'a>(#[serde(serialize_with = "in_a_row")] &'a [Value]);

        output.collect_map(self.0.iter().map(|(name, values)| (name, Values(values))))
    }
}

fn is_false(flag: &bool) -> bool {
    !flag
}

fn in_a_row<S: Serializer, T: Serialize>(items: &[T], output: S) -> Result<S::Ok, S::Error> {
    match items {
        [one] => one.serialize(output),
        _ => FlowSeq(items).serialize(output),
    }
}

fn one_or_list<S: Serializer>(matchers: &[Matcher], output: S) -> Result<S::Ok, S::Error> {
    match matchers {
        [one] => FlowMap(one).serialize(output),
        _ => output.collect_seq(matchers.iter().map(FlowMap)),
    }
}

fn add_once(list: &mut Vec<String>, text: &str) {
    // It goes to terminals and logs, and quotes the user's files.
    let text = text.replace(char::is_control, " ");
    if !list.contains(&text) {
        list.push(text);
    }
}

fn comment(yaml: &mut String, indent: &str, text: &str) -> std::fmt::Result {
    let breaks_the_line =
        |letter: char| letter.is_control() || matches!(letter, '\u{2028}' | '\u{2029}');
    writeln!(yaml, "{indent}# {}", text.replace(breaks_the_line, " "))
}

impl Draft {
    /// Says how the policy behaves differently from its source.
    pub(crate) fn note(&mut self, text: impl AsRef<str>) {
        add_once(&mut self.notes, text.as_ref());
    }

    pub(crate) fn drop_rule(&mut self, text: impl AsRef<str>) {
        add_once(&mut self.dropped, text.as_ref());
    }

    /// Numbers the limits that want a name which another has taken.
    pub(crate) fn name_apart(&mut self) {
        let mut taken = std::collections::HashSet::new();
        for limit in &mut self.limits {
            let wanted = limit.name.replace(char::is_control, " ");
            let mut names = (2..).map(|nth| format!("{wanted} ({nth})"));
            limit.name = wanted.clone();
            while limit.name.trim().is_empty() || !taken.insert(limit.name.clone()) {
                limit.name = names.next().unwrap_or_default();
            }
        }
    }

    pub(crate) fn to_yaml(&self) -> anyhow::Result<String> {
        let mut yaml = String::new();
        comment(&mut yaml, "", &self.heading)?;
        for dropped in &self.dropped {
            comment(&mut yaml, "", &format!("NOT CARRIED OVER: {dropped}"))?;
        }
        for note in &self.notes {
            comment(&mut yaml, "", note)?;
        }
        let settings = serde_saphyr::to_string(&self.settings)?;
        if settings.trim() != "{}" {
            write!(yaml, "\n{settings}")?;
        }
        yaml += if self.limits.is_empty() { "\nlimits: []\n" } else { "\nlimits:" };
        for limit in &self.limits {
            yaml += "\n";
            for note in &limit.notes {
                comment(&mut yaml, "  ", note)?;
            }
            for line in serde_saphyr::to_string(&[limit])?.split_terminator('\n') {
                writeln!(yaml, "  {line}")?;
            }
        }
        Ok(yaml)
    }
}
