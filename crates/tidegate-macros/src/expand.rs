//! The function, with the check in front of its body.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::{
    Block, Error, Expr, FnArg, ItemFn, Pat, Path, Result, ReturnType, Signature, Stmt,
    spanned::Spanned,
};

use crate::settings::{Settings, Wait};

pub(crate) fn expand(settings: &Settings, mut function: ItemFn) -> Result<TokenStream> {
    let mut signature = function.sig.clone();
    let promises = returns_a_future(&signature);
    let boxed = boxed_async_block(&mut function.block).filter(|_| promises).is_some();
    if boxed {
        // What it returns is left for the compiler to work out from the block.
        (signature.asyncness, signature.output) =
            (Some(Default::default()), syn::parse_quote!(-> _));
    }
    let body = match boxed_async_block(&mut function.block).filter(|_| boxed) {
        Some(body) => body,
        None => &mut function.block,
    };
    *body = limited(settings, &signature, body)?;
    Ok(function.into_token_stream())
}

/// The body of `Box::pin(async move { ... })`, which is what `#[async_trait]` makes of a method.
fn boxed_async_block(body: &mut Block) -> Option<&mut Block> {
    let Some(Stmt::Expr(Expr::Call(call), None)) = body.stmts.last_mut() else { return None };
    let Some(Expr::Async(inner)) = call.args.first_mut() else { return None };
    mentions(call.func.to_token_stream(), "pin").then_some(&mut inner.block)
}

fn limited(settings: &Settings, signature: &Signature, body: &Block) -> Result<Block> {
    if signature.asyncness.is_none() && returns_a_future(signature) {
        let advice = "this would block the caller's thread; put `#[rate_limit]` on an `async fn` that this one calls";
        return Err(Error::new_spanned(&signature.ident, advice));
    }
    // These names cannot be seen from the user's own code.
    let [admitted, refused, result] =
        ["admitted", "refused", "result"].map(|name| syn::Ident::new(name, Span::mixed_site()));
    let admission = admission(settings, signature.asyncness.is_some());
    let on_refusal = match (&settings.fallback, settings.wait, &signature.output) {
        (Some(fallback), ..) => call_fallback(fallback, signature)?,
        (_, Some(Wait::Endless), _) => {
            quote!(::core::unreachable!("an endless wait is never refused"))
        }
        (.., ReturnType::Type(_, returned)) => {
            quote_spanned!(returned.span()=> return ::tidegate::attribute::CanRefuse::refusing(#refused))
        }
        (.., ReturnType::Default) => {
            let advice = "a refusal needs somewhere to go: return a `Result`, or add `wait` or `fallback = other_function`";
            return Err(Error::new_spanned(&signature.ident, advice));
        }
    };

    let statements = &body.stmts;
    let run = if settings.limit.is_none() {
        quote!(#(#statements)*)
    } else {
        // A policy's limit may want to know how the call ends, whichever `return` or `?` it leaves by.
        let returned = match &signature.output {
            ReturnType::Type(_, returned) if !mentions(returned.to_token_stream(), "impl") => {
                quote!(#returned)
            }
            ReturnType::Type(..) => quote!(_),
            ReturnType::Default => quote!(()),
        };
        let call = match signature.asyncness {
            Some(_) => {
                // The first `return` fixes the block's type, so that the others coerce to it.
                quote!(async move {
                    if let ::core::option::Option::Some(#result) = ::core::option::Option::None::<#returned> { return #result; }
                    #(#statements)*
                }.await)
            }
            None => quote!(::tidegate::attribute::call_once::<#returned, _>(move || #body)),
        };
        quote! {
            let #result = #call;
            #[allow(unused_imports)]
            use ::tidegate::attribute::NeverFails as _;
            #admitted.ended(::tidegate::attribute::Returned(&#result).failed());
            #result
        }
    };
    syn::parse2(quote!({
        #[allow(unused_variables)]
        let #admitted = match #admission {
            ::core::result::Result::Ok(#admitted) => #admitted,
            ::core::result::Result::Err(#refused) => #on_refusal,
        };
        #run }))
}

/// An expression for `Result<Admitted, Refused>`.
fn admission(
    Settings { rate, burst, limit, key, cost, wait, .. }: &Settings,
    is_async: bool,
) -> TokenStream {
    let support = quote!(::tidegate::attribute);
    let burst = burst.as_ref().map_or(
        quote!(::core::option::Option::None),
        |burst| quote!(::core::option::Option::Some(#burst)),
    );
    let own = rate.as_ref().map(|rate| {
        quote!({
            static LIMITER: ::std::sync::LazyLock<::tidegate::Limiter> = ::std::sync::LazyLock::new(|| #support::limiter(#rate, #burst));
            &*LIMITER
        })
    });
    let cost = cost
        .as_ref()
        .map_or(quote!(1), |cost| quote_spanned!(cost.span()=> ::tidegate::attribute::cost(#cost)));
    let max_wait = match wait {
        None => quote!(#support::MaxWait::None),
        Some(Wait::Endless) => quote!(#support::MaxWait::Endless),
        Some(Wait::Micros(micros)) => {
            quote!(#support::MaxWait::AtMost(::core::time::Duration::from_micros(#micros)))
        }
    };
    let future = match limit {
        Some(name) => {
            let own = own.map_or(
                quote!(::core::option::Option::None),
                |own| quote!(::core::option::Option::Some(#own)),
            );
            let key = key.iter().map(
                |part| quote_spanned!(part.span()=> ::std::string::ToString::to_string(&(#part))),
            );
            quote!(#support::admit_named(#name, #own, [#(#key),*], #cost, #max_wait))
        }
        None => {
            let key = key.iter().map(|part| quote_spanned!(part.span()=> .and(&(#part))));
            quote!(#support::admit_own(#own, #support::OwnKey::default() #(#key)*, #cost, #max_wait))
        }
    };
    // A statement of its own, so that no borrow of the arguments is held while it waits.
    let waiting = syn::Ident::new("waiting", Span::mixed_site());
    let finish = if is_async { quote!(#waiting.await) } else { quote!(#support::finish(#waiting)) };
    quote!({ let #waiting = #future; #finish })
}

fn call_fallback(fallback: &Path, signature: &Signature) -> Result<TokenStream> {
    let argument = |input: &FnArg| match input {
        FnArg::Receiver(receiver) => Ok(receiver.self_token.to_token_stream()),
        FnArg::Typed(typed) => match &*typed.pat {
            Pat::Ident(name) => Ok(name.ident.to_token_stream()),
            pattern => Err(Error::new_spanned(
                pattern,
                "the fallback is passed every argument, so give this one a plain name",
            )),
        },
    };
    let arguments = signature.inputs.iter().map(argument).collect::<Result<Vec<_>>>()?;
    let wait = signature.asyncness.map(|_| quote_spanned!(fallback.span()=> .await));
    Ok(quote_spanned!(fallback.span()=> return #fallback(#(#arguments),*) #wait))
}

fn returns_a_future(signature: &Signature) -> bool {
    ["Future", "BoxFuture", "LocalBoxFuture"]
        .iter()
        .any(|word| mentions(signature.output.to_token_stream(), word))
}

fn mentions(tokens: TokenStream, word: &str) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(name) => name == word,
        TokenTree::Group(group) => mentions(group.stream(), word),
        _ => false,
    })
}
