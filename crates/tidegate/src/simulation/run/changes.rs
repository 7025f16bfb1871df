//! The steps that change the fleet under its callers: operators' actions, reloads, restarts and faults of the store.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::Run;
use crate::{
    Request,
    operate::{Effect, SavedState},
    simulation::{audit::USERS, policies::policy},
    store::fleet::{Coordination, Reply, SharedStore},
};

impl Run {
    /// Acts on one of the random limits.
    pub(super) fn operate(&mut self) {
        let engine = self.any_engine();
        let request =
            Request::new().with("user", self.dice.pick(&USERS)).only(self.dice.pick(&["l0", "l1"]));
        let Some(key) = engine.admin().keys_of(&request).unwrap_or_default().pop() else { return };
        let (admin, lasts) = (engine.admin(), Duration::from_secs(1));
        let action = self.dice.below(5);
        self.story.push(format!("an operator takes action {action} on {key:?}"));
        let to = serde_json::Map::from_iter([("rate".to_owned(), "4/s".into())]);
        let acting: Reply<'_, _> = match action {
            0 => Box::pin(admin.reset(&key)),
            1 => Box::pin(admin.unban(&key)),
            _ => {
                let effect = [Effect::Ban, Effect::Shadow, Effect::Override { to }]
                    [action as usize - 2]
                    .clone();
                Box::pin(async { admin.set_control(&key, effect, lasts).await.map(drop) })
            }
        };
        // An action fails if it does not suit the limit, or the store is down.
        let _ = self.finish(acting);
    }

    pub(super) fn reload(&mut self) {
        let (text, policy) = policy(&mut self.dice);
        self.story.push(format!("a node reloads {text}"));
        self.any_engine().reload(policy).unwrap();
        self.audit.last_reload = self.now();
    }

    pub(super) fn restart(&mut self) {
        // A node in memory saves no permits, and a ticket's local part goes with its node, so it drains first.
        self.drain();
        let nth = self.dice.below(self.engines.len() as u64) as usize;
        // A node that stops leaves behind the answers that it has yet to get, so here they come first.
        self.quiesce(2);
        let old = self.engines[nth].clone();
        self.check_refusals(&old);
        let mut saved = Vec::new();
        old.save_state(&mut saved).unwrap();
        let fleet_state = old.save_fleet_state(true);
        for link in self
            .links
            .iter()
            .filter(|link| old.node.shared().is_some_and(|own| own.node_id() == link.node_id()))
        {
            link.has_stopped.store(true, Relaxed);
        }
        let engine =
            self.start_engine(self.server.is_none().then(|| SavedState::new(saved).unwrap()));
        if let Some(fleet_state) = fleet_state {
            engine.restore_fleet_state(&fleet_state, Duration::ZERO, true).unwrap();
        }
        self.engines[nth] = engine;
    }

    pub(super) fn break_store(&mut self) {
        let is_emptied = self.dice.one_in(4);
        self.story.push(
            if is_emptied { "the store is emptied" } else { "the store freezes or thaws" }.into(),
        );
        self.audit.has_had_fault = true;
        if is_emptied {
            self.audit.has_been_emptied = true;
            self.audit.lost_in_flight =
                self.server.iter().map(|server| server.lock().unanswered.load(Relaxed)).sum();
            self.links[0].purge().unwrap();
        } else {
            self.with_server(|server| server.is_frozen = !server.is_frozen);
        }
    }
}
