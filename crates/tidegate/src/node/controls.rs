//! Keeps this node's copy of the operators' controls in step with the fleet's.

use std::{sync::Arc, time::Duration};

use super::Node;
use crate::{
    snapshot::Control,
    store::fleet::{ControlChange, StoredControls, Unavailable},
};

const FETCH_EVERY: Duration = Duration::from_millis(500);
/// Sharing the secret of the key ids again keeps it alive, and puts it back soon after a loss.
const FETCHES_PER_SHARE: u64 = 4;

fn change(id: String, control: Option<&Control>) -> ControlChange {
    (id, control.and_then(|control| Some((serde_json::to_vec(control).ok()?, control.until))))
}

impl Node {
    /// Sets a control for the whole fleet, or with `None` removes it.
    pub(crate) async fn set_control(
        &self,
        id: String,
        control: Option<Control>,
        prunes: bool,
    ) -> Result<(), Unavailable> {
        let controls = &self.environment.controls;
        if let Some(shared) = self.shared() {
            // The store may have just lost the others.
            self.fetch_controls().await;
            let versions =
                shared.change_controls(vec![change(id.clone(), control.as_ref())], prunes).await?;
            if !controls.advance(versions, id, control) {
                self.fetch_controls().await;
            }
        } else {
            controls.set(id, control);
        }
        // A request that waits for a permit may now be let in.
        self.queues.wake_all_heads();
        Ok(())
    }

    /// Takes the fleet's controls if they have changed, or gives them back if the store has lost them.
    pub(crate) async fn fetch_controls(&self) {
        let (Some(shared), controls) = (self.shared(), &self.environment.controls) else { return };
        let known = controls.version();
        match shared.controls(known.clone()).await {
            Ok(StoredControls::Changed { version, records }) => {
                let read = |record: &Vec<u8>| serde_json::from_slice(record).ok();
                controls.replace(&known, version, records.iter().filter_map(read));
                self.queues.wake_all_heads();
            }
            Ok(StoredControls::Missing) => {
                let lost = controls.in_force(self.clock().now());
                let lost: Vec<_> =
                    lost.iter().map(|control| change(control.id(), Some(control))).collect();
                if !lost.is_empty() && shared.change_controls(lost, false).await.is_ok() {
                    tracing::warn!(
                        "Redis had lost the bans, overrides and shadows; they are put back"
                    );
                }
            }
            Ok(StoredControls::Unchanged) | Err(Unavailable) => {}
        }
    }

    /// Fetches the controls and the secret of the key ids now, and then for as long as the node lives.
    pub(crate) fn follow_fleet(self: &Arc<Self>) {
        let Some(shared) = self.shared() else { return };
        pollster::block_on(async {
            self.fetch_controls().await;
            self.environment.key_ids.share(shared).await;
        });
        let weak = Arc::downgrade(self);
        shared.spawn(Box::pin(async move {
            for turn in 1u64.. {
                let Some(pause) =
                    weak.upgrade().and_then(|node| Some(node.shared()?.sleep(FETCH_EVERY)))
                else {
                    return;
                };
                pause.await;
                let Some(node) = weak.upgrade() else { return };
                node.fetch_controls().await;
                if let Some(shared) = node.shared()
                    && turn.is_multiple_of(FETCHES_PER_SHARE)
                {
                    node.environment.key_ids.share(shared).await;
                }
            }
        }));
    }
}
