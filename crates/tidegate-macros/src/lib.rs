//! The `#[rate_limit]` attribute. Use it as `tidegate::rate_limit`, with that crate's `macros` feature.

mod expand;
mod settings;

use proc_macro::TokenStream;

/// Limits how often a function or method runs. It may be sync or async, under `#[async_trait]` too.
///
/// ```
/// use tidegate::{Refused, rate_limit};
///
/// #[rate_limit("1/min", key = user_id)]
/// fn export(user_id: u64) -> Result<String, Refused> {
///     Ok(format!("the data of {user_id}"))
/// }
///
/// assert!(export(7).is_ok());
/// assert!(export(7).unwrap_err().retry_after().is_some());
/// ```
///
/// | Setting | Meaning |
/// |---|---|
/// | `"100/s"` | The rate. It comes first, and is checked when you compile. |
/// | `burst = 10` | What the bucket holds. Default: the rate's count. |
/// | `key = user.id` | An expression of the arguments, or a tuple of them: one counter for each value. Default: one counter for all calls, whatever `self` or the type arguments are. |
/// | `cost = items.len()` | An unsigned integer. Default: 1. |
/// | `wait` | Waits for its turn, however long. A sync function blocks. With `limit`, it needs a rate too. |
/// | `wait = "2s"` | Waits that long at most, and is then refused. |
/// | `fallback = cached` | On a refusal, returns what that function does with the same arguments, which need plain names. For a method, write `Self::cached`. It is async if this one is. |
/// | `limit = "search"` | Uses that limit of the policy given to `tidegate::set_engine`, so that the number can change without a release. |
///
/// With neither `fallback` nor an endless `wait`, the function returns a `Result` whose error is
/// `From<tidegate::Refused>`, as `tonic::Status` is with the `tonic` feature.
///
/// A named limit applies whatever its `match` says, and may be of any kind. The parts of `key` are `Display`,
/// and become its key attributes, in order. An `Err` or a panic counts as an error for a breaker. Permits are
/// held until the function returns, or their `hold` passes. A rate that is given as well serves while there is
/// no such limit; without one, the call is then refused. An endless `wait` for a cost that the limit never admits
/// lasts until the policy changes.
#[proc_macro_attribute]
pub fn rate_limit(settings: TokenStream, function: TokenStream) -> TokenStream {
    let expanded = syn::parse(settings)
        .and_then(|settings| expand::expand(&settings, syn::parse(function.clone())?));
    match expanded {
        Ok(expanded) => expanded.into(),
        // With the function as it was, so that its callers add no errors of their own.
        Err(error) => TokenStream::from_iter([error.into_compile_error().into(), function]),
    }
}
