//! Extracting the attributes of one request.

use std::borrow::Cow;

use smallvec::SmallVec;
use tidegate_core::Micros;

use super::{
    Attribute, Attributes, Derivation, Found, PathReading, Read, Source, View, Views,
    fields::{self, Fields},
    path,
    table::Table,
    value::{Form, Value, fold_case},
};
use crate::RequestError;

impl Attributes {
    /// Puts every reading of the request in `views`, the usual one first.
    #[inline]
    pub(crate) fn resolve<'a>(
        &'a self,
        source: &'a impl Source,
        now: Micros,
        views: &mut Views<'a>,
    ) -> Result<(), RequestError> {
        let mut resolver = Resolver {
            attributes: self,
            source,
            now,
            pass: 0,
            passes: 1,
            #[cfg(feature = "jwt")]
            tokens: None,
        };
        loop {
            let target = if self.reads_path { resolver.given("path") } else { None };
            let plain = if let Some(Cow::Borrowed(target)) = target {
                path::as_it_stands(target)
            } else {
                None
            };
            match target {
                Some(target) if plain.is_none() => resolver.fill_each_reading(target, views)?,
                _ => {
                    let view = views.last_mut();
                    view.path = plain
                        .map(|path| PathReading { as_cased: path.into(), folded: path.into() });
                    resolver.fill(view)?;
                }
            }
            resolver.pass += 1;
            if resolver.pass == resolver.passes {
                return Ok(());
            }
            views.add();
        }
    }
}

struct Resolver<'a, S> {
    attributes: &'a Attributes,
    source: &'a S,
    #[cfg_attr(not(feature = "jwt"), allow(dead_code))]
    now: Micros,
    /// The first pass takes the first of repeated values, and later passes take the last. Each
    /// takes the next valid token.
    pass: usize,
    /// How many passes are needed, as far as is known yet.
    passes: usize,
    /// The tokens are verified once, when a claim is first needed.
    #[cfg(feature = "jwt")]
    tokens: Option<Tokens>,
}

#[cfg(feature = "jwt")]
struct Tokens {
    were_presented: bool,
    valid: super::jwt::Verified,
}

impl<'a, S: Source> Resolver<'a, S> {
    #[inline(always)]
    fn pick(&mut self, mut values: impl Iterator<Item = Cow<'a, str>>) -> Option<Cow<'a, str>> {
        let mut value = values.next()?;
        if let Some(last) = values.last()
            && last != value
        {
            self.passes = self.passes.max(2);
            if self.pass > 0 {
                value = last;
            }
        }
        if value.is_empty() { None } else { Some(value) }
    }

    #[inline(always)]
    fn given(&mut self, name: &str) -> Option<Cow<'a, str>> {
        self.pick(self.source.values(name))
    }

    /// The first goes in the last view that there is.
    #[inline(never)]
    fn fill_each_reading(
        &mut self,
        target: Cow<'a, str>,
        views: &mut Views<'a>,
    ) -> Result<(), RequestError> {
        let readings = match target {
            Cow::Borrowed(target) => path::readings(path::split_target(target).0),
            Cow::Owned(target) => {
                let readings = path::readings(path::split_target(&target).0);
                readings.into_iter().map(|reading| reading.into_owned().into()).collect()
            }
        };
        for (nth, as_cased) in readings.into_iter().enumerate() {
            if nth > 0 {
                views.add();
            }
            let view = views.last_mut();
            view.path = Some(PathReading { folded: fold_case(as_cased.clone()), as_cased });
            self.fill(view)?;
        }
        Ok(())
    }

    #[inline]
    fn fill(&mut self, view: &mut View<'a>) -> Result<(), RequestError> {
        let Attributes { list, tenancy, .. } = self.attributes;
        self.fill_with(
            &list[..tenancy.as_ref().map_or(list.len(), |tenancy| tenancy.position)],
            view,
        )?;
        let Some(tenancy) = tenancy else { return Ok(()) };
        let (domain, host) =
            (self.given("domain"), self.given("host").map(|host| Form::Host.normalise(host)));
        // A resource's limit is named after its namespace.
        let named = self.source.only().and_then(|limit| Some(limit.split_once('/')?.0));
        let owner = named.or_else(|| tenancy.owners.find(domain.as_deref(), host.as_deref()));
        view.values.push(owner.and_then(Value::text).map(Found::from));
        let Some(own) = owner.and_then(|owner| tenancy.attributes.get(owner)) else {
            return Ok(());
        };
        view.gap = view.values.len()..own.start;
        self.fill_with(&list[own.clone()], view)
    }

    fn fill_with(
        &mut self,
        attributes: &'a [Attribute],
        view: &mut View<'a>,
    ) -> Result<(), RequestError> {
        for attribute in attributes {
            let given = match attribute.derivation {
                Derivation::Path | Derivation::Holds(_) => None,
                _ => self.given(&attribute.name),
            };
            // The usual cases are written where they stay. Returned through memory, they would stall the copy.
            match (given, &attribute.derivation, &view.path) {
                (Some(Cow::Borrowed(text)), ..) if attribute.form.leaves_alone(text) => {
                    view.push_text(text)
                }
                (
                    None,
                    Derivation::Path,
                    &Some(PathReading { folded: Cow::Borrowed(path), .. }),
                ) => view.push_text(path),
                (Some(text), ..) => {
                    let value = attribute
                        .form
                        .value(text)
                        .ok_or_else(|| RequestError::NotAnAddress(attribute.name.clone()))?;
                    view.values.push(Some(value.into()));
                }
                (None, ..) => {
                    let found = self.derive(attribute, view)?;
                    view.values.push(found);
                }
            }
        }
        Ok(())
    }

    fn derive(
        &mut self,
        attribute: &'a Attribute,
        view: &mut View<'a>,
    ) -> Result<Option<Found<'a>>, RequestError> {
        let value = match &attribute.derivation {
            Derivation::Nowhere | Derivation::Owner => None,
            Derivation::Holds(any) => any.find(view).and_then(|_| Value::text("true")),
            Derivation::Path => view.path.as_ref().map(|path| Value::Text(path.folded.clone())),
            Derivation::ExactPath => self.given("path").map(|target| {
                Value::Text(match target {
                    Cow::Borrowed(target) => path::exact(target),
                    Cow::Owned(target) => path::exact(&target).into_owned().into(),
                })
            }),
            Derivation::ClientAddress => self.attributes.trust.client(self.source)?.map(Value::Ip),
            Derivation::Query(name) => self.field("path", name, fields::query),
            Derivation::Cookie(name) => self.field("header.cookie", name, fields::cookies),
            Derivation::Bearer => {
                let token = self.field(AUTHORIZATION, "Bearer", fields::credentials);
                if token.is_none() && self.source.values(AUTHORIZATION).any(|line| !line.is_empty())
                {
                    view.reject_next();
                }
                token
            }
            Derivation::Claim(claim) => match self.claim(claim, view)? {
                Some(Value::Text(text)) => attribute.form.value(text),
                other => other,
            },
            Derivation::Defined { from, table, default } => {
                let found = match table {
                    Some(table) => look_up(self.attributes, view, from, table),
                    None => first_present(self.attributes, view, from),
                };
                let found = found.or_else(|| Value::text(default.as_deref()?).map(Found::from));
                let was_rejected = |source: &Read| {
                    view.is_rejected(source)
                        || self.attributes.of(source).is_credential && view.get(source).is_some()
                };
                if found.is_none() && from.iter().any(was_rejected) {
                    view.reject_next();
                }
                return Ok(found);
            }
        };
        Ok(value.map(Found::from))
    }

    /// One field from within another attribute.
    fn field(&mut self, within: &str, name: &str, fields: Fields) -> Option<Value<'a>> {
        let found = fields_of(self.source, within, name, fields);
        self.pick(found.into_iter()).map(Value::Text)
    }

    #[cfg(feature = "jwt")]
    fn claim(
        &mut self,
        claim: &str,
        view: &mut View<'a>,
    ) -> Result<Option<Value<'a>>, RequestError> {
        let Some(verifier) = &self.attributes.verifier else { return Ok(None) };
        let tokens = match &self.tokens {
            Some(tokens) => tokens,
            None => {
                let lines = lines_with_tokens(self.source);
                let valid = verifier.verify_all(&lines, self.now)?;
                self.passes = self.passes.max(valid.len());
                self.tokens.insert(Tokens { were_presented: !lines.is_empty(), valid })
            }
        };
        let claims = tokens.valid.get(self.pass).or(tokens.valid.last());
        if claims.is_none() && tokens.were_presented {
            view.reject_next();
        }
        Ok(claims.and_then(|claims| claims.get(claim)))
    }

    #[cfg(not(feature = "jwt"))]
    fn claim(&mut self, _: &str, _: &mut View<'a>) -> Result<Option<Value<'a>>, RequestError> {
        Ok(None)
    }
}

const AUTHORIZATION: &str = "header.authorization";

type Texts<'a> = SmallVec<[Cow<'a, str>; 2]>;

fn fields_of<'a>(source: &'a impl Source, within: &str, name: &str, fields: Fields) -> Texts<'a> {
    let mut found = Texts::new();
    for text in source.values(within) {
        match text {
            Cow::Borrowed(text) => fields(text, name, &mut |value| found.push(value)),
            Cow::Owned(text) => {
                fields(&text, name, &mut |value| found.push(value.into_owned().into()))
            }
        }
    }
    found
}

/// Everywhere that verifiers look for a token by default.
#[cfg(feature = "jwt")]
pub(crate) fn lines_with_tokens(source: &impl Source) -> Texts<'_> {
    let mut lines = fields_of(source, "path", "access_token", fields::query);
    lines.insert_many(0, source.values(AUTHORIZATION).chain(source.values("query.access_token")));
    lines.retain(|line| !line.is_empty());
    lines
}

/// A table's answer is one identity, whichever source led to it.
#[inline]
fn look_up<'a>(
    attributes: &Attributes,
    view: &View<'a>,
    from: &[Read],
    table: &'a Table,
) -> Option<Found<'a>> {
    for source in from {
        let Some(found) = view.get(source) else { continue };
        let answer = table.get(&found.value);
        // A false credential in one place must not hide a real one in the next.
        if answer.is_some() || !attributes.of(source).is_credential {
            return Value::text(answer?).map(Found::from);
        }
    }
    None
}

#[inline]
fn first_present<'a>(attributes: &Attributes, view: &View<'a>, from: &[Read]) -> Option<Found<'a>> {
    let (nth, found) =
        from.iter().enumerate().find_map(|(nth, read)| Some((nth, view.get(read)?)))?;
    // By name and not by position, so that adding a source to the list refills no other's counters.
    let name = if nth == 0 { "" } else { attributes.name(&from[nth]) };
    let origin = name
        .bytes()
        .fold(found.origin, |mixed, byte| mixed.wrapping_mul(257).wrapping_add(byte.into()));
    let value = match view.slot(from[nth].position).and_then(Option::as_ref) {
        Some(stored) => stored.value.clone(),
        None => found.into_owned().value.into_owned(),
    };
    Some(Found { value, origin })
}
