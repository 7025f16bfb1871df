//! How the memory that the process has is shared out, so that it refuses work and is never killed.

use bytesize::ByteSize;

use crate::net::{BODIES, RESERVE, RETRIES, TRAFFIC};

const MIB: usize = 1 << 20;
/// The program, its threads and an ordinary policy.
const FIXED_BYTES: usize = 48 * MIB;
const TICKET_BYTES: usize = 1 << 10;
/// What is assumed on a system that does not say how much it has.
const ASSUMED_BYTES: usize = 4 << 30;

#[derive(clap::Args)]
#[command(next_help_heading = "Process")]
pub(crate) struct MemoryArgs {
    /// The memory that the process may use, which sets the other bounds [default: the container's, or the machine's]
    #[arg(long, env = "TIDEGATE_MEMORY_LIMIT", value_name = "SIZE", value_parser = parse_size)]
    memory_limit: Option<usize>,
    /// The cap on counters. At the cap, the least used make way for new ones [default: a quarter of --memory-limit, up to 1GiB]
    #[arg(long, env = "TIDEGATE_MAX_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    max_memory: Option<usize>,
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    match text.parse::<ByteSize>().map(|size| usize::try_from(size.as_u64())) {
        Ok(Ok(bytes)) if bytes >= MIB => Ok(bytes),
        _ => Err("write a size of at least 1MiB, such as 256MiB or 2GiB"),
    }
}

impl MemoryArgs {
    /// Bounds the process's connections and bodies, and the engine's counters and tickets.
    pub(crate) fn share_out(&self, engine: tidegate::EngineBuilder) -> tidegate::EngineBuilder {
        let whole =
            self.memory_limit.or_else(super::machine::memory_limit).unwrap_or(ASSUMED_BYTES);
        let counters = self.max_memory.unwrap_or((whole / 4).min(1_024 * MIB));
        // While the table of counters grows, it takes up to a third more than its cap.
        let left =
            whole.saturating_sub(FIXED_BYTES).saturating_sub(counters.saturating_add(counters / 3));
        if left < whole / 8 {
            let (whole, counters) = (ByteSize(whole as u64), ByteSize(counters as u64));
            tracing::warn!(
                "{whole} of memory leaves little for connections beside {counters} of counters"
            );
        }
        let left = left.max(whole / 8);
        TRAFFIC.set_limit(left / 10 * 6);
        RESERVE.set_limit(left / 20);
        RETRIES.set_limit(left / 20);
        BODIES.set_limit((left / 20).min(64 * MIB));
        engine.max_memory(counters).max_tickets((left / 5 / TICKET_BYTES).min(500_000))
    }
}
