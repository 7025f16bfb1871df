//! Counts a key's refusals, and bans it when there have been enough.

use std::sync::Arc;

use tidegate_core::Outcome;

use crate::{
    engine::{Loaded, plan::Planned, stores::Stores},
    store::memory::Amendment,
};

/// Notes one refusal. If the key is banned, now or already, it says for how long.
pub(super) async fn strike(
    stores: &Stores,
    loaded: &Arc<Loaded>,
    ban: &Planned,
    strikes: &Planned,
) -> Option<Outcome> {
    // Asked together, so that a refusal during a ban is no strike.
    let [Some(standing), Some(struck)] =
        stores.charge(loaded, &[*ban, *strikes], true, None).await.answers[..]
    else {
        return None;
    };
    if !standing.outcome.fits() {
        return Some(standing.outcome);
    }
    if struck.outcome.fits() {
        return None;
    }
    // If another request has just banned it, this does not fit, and so does not extend the ban.
    let sentence =
        stores.charge(loaded, &[Planned { cost: 1, ..*ban }], true, None).await.answers[0]?;
    stores.amend(loaded, strikes, struck.home, Amendment::Clear).await;
    Some(Outcome::closed_for(sentence.outcome.reset_after()))
}
