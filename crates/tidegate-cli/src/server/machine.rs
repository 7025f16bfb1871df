//! The CPU and memory in use, for `adapt`: the container's where it has limits, else the host's.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use tidegate::{Engine, Signals};

pub(super) async fn report_every_second(engine: Arc<Engine>) {
    let (machine, started) = (Machine::at(Path::new("/")), Instant::now());
    let (mut earlier, mut has_warned) = (None, false);
    loop {
        if engine.policy().watches_the_machine() {
            let now = machine.cpu_time(started.elapsed());
            let cpu = now
                .zip(std::mem::replace(&mut earlier, now))
                .map(|(now, earlier)| (now.0 - earlier.0) / (now.1 - earlier.1));
            engine.report_own_machine(Signals {
                cpu,
                memory: machine.memory(),
                ..Signals::default()
            });
            if now.is_none() && !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    "cannot read this machine's CPU and memory; `adapt` hears of them only through /v1/signals"
                );
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// This process's CPU time, and on Linux its resident bytes.
pub(crate) fn process_usage() -> (Duration, Option<f64>) {
    let cpu = nix::time::clock_gettime(nix::time::ClockId::CLOCK_PROCESS_CPUTIME_ID);
    (
        cpu.map(Into::into).unwrap_or_default(),
        number("/proc/self/status".into(), "VmRSS:").map(|kibibytes| kibibytes * 1_024.0),
    )
}

/// The bytes that this process may use: the least that any of its cgroups allows, or the host's.
pub(super) fn memory_limit() -> Option<usize> {
    Machine::at(Path::new("/")).memory_limit().map(|bytes| bytes as usize)
}

struct Machine {
    proc: PathBuf,
    /// The root of cgroup v1's controllers.
    cgroups: PathBuf,
    /// This process's cgroup v2, then those above it, since any of them may set the limit.
    groups: Vec<PathBuf>,
    /// The same, in cgroup v1's memory controller.
    memory_groups: Vec<PathBuf>,
}

/// The numbers on the line that starts with `label`, up to the first word that is not one.
fn numbers(file: PathBuf, label: &str) -> Option<Vec<f64>> {
    let text = std::fs::read_to_string(file).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
    Some(rest.split_whitespace().map_while(|word| word.parse().ok()).collect())
}

fn number(file: PathBuf, label: &str) -> Option<f64> {
    numbers(file, label)?.first().copied()
}

impl Machine {
    fn at(root: &Path) -> Self {
        let (proc, cgroups) = (root.join("proc"), root.join("sys/fs/cgroup"));
        let membership = std::fs::read_to_string(proc.join("self/cgroup")).unwrap_or_default();
        let own = membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
        let own_in_v1 = membership.lines().find_map(|line| Some(line.split_once(":memory:/")?.1));
        let above_in_v1 = Path::new(own_in_v1.unwrap_or_default()).ancestors();
        Self {
            memory_groups: above_in_v1.map(|group| cgroups.join("memory").join(group)).collect(),
            groups: Path::new(own).ancestors().map(|group| cgroups.join(group)).collect(),
            proc,
            cgroups,
        }
    }

    fn memory_limit(&self) -> Option<f64> {
        let host = number(self.proc.join("meminfo"), "MemTotal:")? * 1_024.0;
        let in_v2 = self.groups.iter().map(|group| group.join("memory.max"));
        let in_v1 = self.memory_groups.iter().map(|group| group.join("memory.limit_in_bytes"));
        Some(in_v2.chain(in_v1).filter_map(|file| number(file, "")).fold(host, f64::min))
    }

    /// The CPU time used and the CPU time there was to use, both since some fixed moment.
    fn cpu_time(&self, elapsed: Duration) -> Option<(f64, f64)> {
        let allowed = |quota: f64, period: f64| elapsed.as_micros() as f64 * quota / period;
        let in_v2 = |group: &PathBuf| {
            let [quota, period] = numbers(group.join("cpu.max"), "")?[..] else { return None };
            Some((number(group.join("cpu.stat"), "usage_usec")?, allowed(quota, period)))
        };
        let in_v1 = || {
            let read = |file| number(self.cgroups.join(file), "");
            let quota = read("cpu/cpu.cfs_quota_us").filter(|quota| *quota > 0.0)?;
            Some((
                read("cpuacct/cpuacct.usage")? / 1e3,
                allowed(quota, read("cpu/cpu.cfs_period_us")?),
            ))
        };
        let on_host = || {
            let times = numbers(self.proc.join("stat"), "cpu ")?;
            let all: f64 = times.iter().take(8).sum();
            Some((all - times.get(3)? - times.get(4)?, all))
        };
        self.groups.iter().find_map(in_v2).or_else(in_v1).or_else(on_host)
    }

    /// The share in use, leaving out the file cache that could be dropped.
    fn memory(&self) -> Option<f64> {
        let host = number(self.proc.join("meminfo"), "MemTotal:")?;
        let in_group = |group: PathBuf, [limit, used, droppable]: [&str; 3]| {
            let limit = number(group.join(limit), "").filter(|limit| *limit < host * 1_024.0)?;
            Some(
                (number(group.join(used), "")? - number(group.join("memory.stat"), droppable)?)
                    / limit,
            )
        };
        let in_v2 = self.groups.iter().find_map(|group| {
            in_group(group.clone(), ["memory.max", "memory.current", "inactive_file "])
        });
        in_v2
            .or_else(|| {
                in_group(
                    self.cgroups.join("memory"),
                    ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "],
                )
            })
            .or_else(|| Some(1.0 - number(self.proc.join("meminfo"), "MemAvailable:")? / host))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readings(cgroup_files: &[(&str, &str)]) -> (Option<(f64, f64)>, Option<f64>, Option<f64>) {
        let root = tempfile::tempdir().unwrap();
        let host = [
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("proc/stat", "cpu  30 0 10 50 10 0 0 0 5 0\ncpu0 1 1 1 1 1\n"),
            ("proc/meminfo", "MemTotal: 1000 kB\nMemFree: 1 kB\nMemAvailable: 750 kB\n"),
        ];
        let in_cgroups =
            cgroup_files.iter().map(|(name, text)| (format!("sys/fs/cgroup/{name}"), *text));
        for (name, text) in in_cgroups.chain(host.map(|(name, text)| (name.to_owned(), text))) {
            std::fs::create_dir_all(root.path().join(&name).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(name), text).unwrap();
        }
        let machine = Machine::at(root.path());
        (machine.cpu_time(Duration::from_secs(2)), machine.memory(), machine.memory_limit())
    }

    #[test]
    fn a_cgroup_v2_limit_is_found_above_a_group_that_has_none() {
        let files = [
            ("pod/app/cpu.max", "max 100000\n"),
            ("pod/app/memory.max", "max\n"),
            ("pod/cpu.max", "50000 100000\n"),
            ("pod/cpu.stat", "usage_usec 900000\nuser_usec 1\n"),
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "900\n"),
            ("pod/memory.stat", "active_file 1\ninactive_file 400\n"),
        ];
        assert_eq!(readings(&files), (Some((900_000.0, 1_000_000.0)), Some(0.5), Some(1_000.0)));
    }

    #[test]
    fn cgroup_v1_counts_only_where_it_sets_a_limit() {
        let files = |quota, limit| {
            readings(&[
                ("cpu/cpu.cfs_quota_us", quota),
                ("cpu/cpu.cfs_period_us", "100000"),
                ("cpuacct/cpuacct.usage", "3000000000"),
                ("memory/memory.limit_in_bytes", limit),
                ("memory/memory.usage_in_bytes", "900"),
                ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 150"),
            ])
        };
        assert_eq!(
            files("200000", "1000"),
            (Some((3_000_000.0, 4_000_000.0)), Some(0.75), Some(1_000.0))
        );
        assert_eq!(
            files("-1", "9223372036854771712"),
            (Some((40.0, 100.0)), Some(0.25), Some(1_024_000.0))
        );
    }
}
