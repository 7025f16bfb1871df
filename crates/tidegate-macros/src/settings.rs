//! What stands between the attribute's brackets, checked.

use syn::{
    Error, Expr, Ident, LitInt, LitStr, Path, Result, Token,
    parse::{Parse, ParseStream},
};
use tidegate_core::{Quota, Rate};

#[derive(Default)]
pub(crate) struct Settings {
    pub(crate) rate: Option<LitStr>,
    pub(crate) burst: Option<LitInt>,
    pub(crate) limit: Option<LitStr>,
    /// The parts of a tuple, or the one key.
    pub(crate) key: Vec<Expr>,
    pub(crate) cost: Option<Expr>,
    pub(crate) wait: Option<Wait>,
    pub(crate) fallback: Option<Path>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wait {
    Endless,
    Micros(u64),
}

impl Parse for Settings {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let (mut settings, mut seen) = (Self::default(), Vec::<Ident>::new());
        if input.peek(syn::Lit) {
            let rate = input.parse().map_err(|error| {
                Error::new(error.span(), "write the rate in quotes, like \"100/s\"")
            })?;
            settings.rate = Some(rate);
            end_of_setting(input)?;
        }
        while !input.is_empty() {
            let name: Ident = input.parse()?;
            if seen.contains(&name) {
                return Err(Error::new(name.span(), format!("`{name}` is given twice")));
            }
            let value = || input.parse::<Token![=]>().map(|_| input);
            match &*name.to_string() {
                "burst" => settings.burst = Some(value()?.parse()?),
                "limit" => settings.limit = Some(value()?.parse()?),
                "cost" => settings.cost = Some(value()?.parse()?),
                "fallback" => settings.fallback = Some(value()?.parse()?),
                "key" => {
                    settings.key = match value()?.parse()? {
                        Expr::Tuple(parts) => parts.elems.into_iter().collect(),
                        one => vec![one],
                    }
                }
                "wait" if input.peek(Token![=]) => {
                    settings.wait = Some(timeout(&value()?.parse()?)?)
                }
                "wait" => settings.wait = Some(Wait::Endless),
                _ => {
                    return Err(Error::new(
                        name.span(),
                        "expected `key`, `cost`, `burst`, `limit`, `wait` or `fallback`",
                    ));
                }
            }
            seen.push(name);
            end_of_setting(input)?;
        }
        settings.check().map(|()| settings)
    }
}

fn end_of_setting(input: ParseStream<'_>) -> Result<()> {
    if input.is_empty() { Ok(()) } else { input.parse::<Token![,]>().map(drop) }
}

fn timeout(written: &LitStr) -> Result<Wait> {
    let timeout = humantime::parse_duration(&written.value().to_lowercase());
    let timeout = timeout.map_err(|_| {
        Error::new(written.span(), "write a length of time, like \"500ms\" or \"2s\"")
    })?;
    Ok(Wait::Micros(timeout.as_micros().try_into().unwrap_or(u64::MAX)))
}

impl Settings {
    fn check(&self) -> Result<()> {
        let is_endless = self.wait == Some(Wait::Endless);
        if let Some(fallback) = self.fallback.as_ref().filter(|_| is_endless) {
            return Err(Error::new_spanned(
                fallback,
                "an endless `wait` never falls back; write `wait = \"2s\"`",
            ));
        }
        let Some(written) = &self.rate else {
            return match (&self.limit, &self.burst) {
                (None, _) => Err(Error::new(
                    proc_macro2::Span::call_site(),
                    "give a rate like \"100/s\", or `limit = \"name\"`",
                )),
                (_, Some(burst)) => Err(Error::new(
                    burst.span(),
                    "`burst` goes with a rate; a named limit has its own",
                )),
                (Some(limit), _) if is_endless => Err(Error::new(
                    limit.span(),
                    "an endless `wait` cannot report that this limit is missing; put a default rate first, or write `wait = \"2s\"`",
                )),
                _ => Ok(()),
            };
        };
        let rate: Rate =
            written.value().parse().map_err(|error| Error::new(written.span(), error))?;
        if is_endless && rate.count() == 0 {
            return Err(Error::new(written.span(), "at this rate, `wait` would never end"));
        }
        let mut quota = Quota::new(rate);
        quota.burst = self.burst.as_ref().map(LitInt::base10_parse).transpose()?;
        quota.rule().map(drop).map_err(|error| {
            Error::new(self.burst.as_ref().map_or(written.span(), LitInt::span), error)
        })
    }
}
