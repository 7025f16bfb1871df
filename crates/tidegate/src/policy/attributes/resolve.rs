//! Extracting the attributes of one request.

use std::borrow::Cow;

use smallvec::SmallVec;
use tidegate_core::Micros;

use super::{
    Attribute, Attributes, Derivation, Found, PathReading, Read, Source, View, Views, path,
    table::Table,
    value::{Form, Value, fold_case},
};
use crate::RequestError;

impl Attributes {
    /// Puts every reading of the request in `views`, the usual one first. It starts as [`one_view`](super::one_view).
    #[inline]
    pub(crate) fn resolve<'a>(
        &'a self,
        source: &'a impl Source,
        now: Micros,
        views: &mut Views<'a>,
    ) -> Result<(), RequestError> {
        for takes_last in [false, true] {
            let mut resolver = Resolver {
                attributes: self,
                source,
                now,
                takes_last,
                saw_repeat: false,
                #[cfg(feature = "jwt")]
                claims: None,
            };
            if takes_last {
                views.push(View::default());
            }
            let target = if self.reads_path { resolver.given("path") } else { None };
            let plain = if let Some(Cow::Borrowed(target)) = target {
                path::as_it_stands(target)
            } else {
                None
            };
            match (target, plain, views.last_mut()) {
                (Some(target), None, _) => resolver.fill_each_reading(target, views)?,
                (_, plain, Some(view)) => {
                    view.path = plain
                        .map(|path| PathReading { as_cased: path.into(), folded: path.into() });
                    resolver.fill(view)?;
                }
                (.., None) => {}
            }
            if !resolver.saw_repeat {
                break;
            }
        }
        Ok(())
    }
}

struct Resolver<'a, S> {
    attributes: &'a Attributes,
    source: &'a S,
    #[cfg_attr(not(feature = "jwt"), allow(dead_code))]
    now: Micros,
    takes_last: bool,
    saw_repeat: bool,
    /// Verified at most once.
    #[cfg(feature = "jwt")]
    claims: Option<Option<std::sync::Arc<super::jwt::Claims>>>,
}

impl<'a, S: Source> Resolver<'a, S> {
    #[inline(always)]
    fn pick(&mut self, mut values: impl Iterator<Item = Cow<'a, str>>) -> Option<Cow<'a, str>> {
        let first = values.next()?;
        let last = values.last().filter(|last| *last != first);
        self.saw_repeat |= last.is_some();
        Some(last.filter(|_| self.takes_last).unwrap_or(first)).filter(|text| !text.is_empty())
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
        for (at, as_cased) in (views.len() - 1..).zip(readings) {
            views.resize_with(at + 1, View::default);
            views[at].path = Some(PathReading { folded: fold_case(as_cased.clone()), as_cased });
            self.fill(&mut views[at])?;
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
                    let found = self.derive(&attribute.derivation, view)?;
                    view.values.push(found);
                }
            }
        }
        Ok(())
    }

    fn derive(
        &mut self,
        derivation: &'a Derivation,
        view: &View<'a>,
    ) -> Result<Option<Found<'a>>, RequestError> {
        let value = match derivation {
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
            Derivation::Query(name) => self.field("path", name, query_fields),
            Derivation::Cookie(name) => self.field("header.cookie", name, cookies),
            Derivation::Claim(claim) => self.claim(claim),
            Derivation::Defined { from, table, default } => {
                let found = first_present(self.attributes, view, from, table.as_deref());
                return Ok(found.or_else(|| Value::text(default.as_deref()?).map(Found::from)));
            }
        };
        Ok(value.map(Found::from))
    }

    /// One `name=value` field from within another attribute.
    fn field(&mut self, within: &str, name: &str, fields: Fields) -> Option<Value<'a>> {
        let mut found = SmallVec::<[Cow<'a, str>; 2]>::new();
        for text in self.source.values(within) {
            match text {
                Cow::Borrowed(text) => fields(text, name, &mut |value| found.push(value)),
                Cow::Owned(text) => {
                    fields(&text, name, &mut |value| found.push(value.into_owned().into()))
                }
            }
        }
        self.pick(found.into_iter()).map(Value::Text)
    }

    #[cfg(feature = "jwt")]
    fn claim(&mut self, claim: &str) -> Option<Value<'a>> {
        let verifier = self.attributes.verifier.as_ref()?;
        if self.claims.is_none() {
            let authorization = self.given("header.authorization");
            self.claims = Some(authorization.and_then(|header| verifier.claims(&header, self.now)));
        }
        self.claims.as_ref()?.as_ref()?.get(claim)
    }

    #[cfg(not(feature = "jwt"))]
    fn claim(&mut self, _: &str) -> Option<Value<'a>> {
        None
    }
}

#[inline]
fn first_present<'a>(
    attributes: &Attributes,
    view: &View<'a>,
    from: &[Read],
    table: Option<&'a Table>,
) -> Option<Found<'a>> {
    let (nth, found) =
        from.iter().enumerate().find_map(|(nth, read)| Some((nth, view.get(read)?)))?;
    if let Some(table) = table {
        // A table's answer is one identity, whichever source led to it.
        return Value::text(table.get(&found.value)?).map(Found::from);
    }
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

/// Reports the value of each field of that name in the text.
type Fields = for<'t> fn(&'t str, &str, &mut dyn FnMut(Cow<'t, str>));

fn query_fields<'t>(target: &'t str, name: &str, report: &mut dyn FnMut(Cow<'t, str>)) {
    let fields = form_urlencoded::parse(path::split_target(target).1.as_bytes());
    fields.filter(|(field, _)| field == name).for_each(|(_, value)| report(value));
}

/// Frameworks unquote and decode a cookie, so respelling one must not make it a new key.
fn cookies<'t>(line: &'t str, name: &str, report: &mut dyn FnMut(Cow<'t, str>)) {
    for (cookie, value) in line.split(';').filter_map(|pair| pair.split_once('=')) {
        if cookie.trim() == name {
            let value = value.trim().trim_matches('"');
            report(percent_encoding::percent_decode_str(value).decode_utf8_lossy());
        }
    }
}
