//! Several Redis processes that work together.

use redis::Value;

use crate::{Flavour, Redis, free_port, wait_until};

/// Three primaries, each with a third of the slots.
pub struct Cluster {
    /// In the order of their slots.
    pub nodes: Vec<Redis>,
    buses: Vec<u16>,
}

impl Cluster {
    /// Returns once every node says the Cluster is up.
    pub fn start(flavour: Flavour) -> Self {
        Self::start_with(flavour, [""; 3])
    }

    /// `configs` has further lines for each node's configuration file.
    pub fn start_with(flavour: Flavour, configs: [impl AsRef<str>; 3]) -> Self {
        let mut cluster = Self { nodes: Vec::new(), buses: Vec::new() };
        for (third, config) in configs.iter().enumerate() {
            let node = cluster.add_node(flavour, config.as_ref());
            node.run::<()>(&format!(
                "CLUSTER ADDSLOTSRANGE {} {}",
                third * 16_384 / 3,
                (third + 1) * 16_384 / 3 - 1
            ));
        }
        cluster.wait_until_up();
        cluster
    }

    fn add_node(&mut self, flavour: Flavour, config: &str) -> &Redis {
        let bus = free_port();
        let config = format!(
            "cluster-enabled yes\ncluster-port {bus}\ncluster-node-timeout 2000\ncluster-require-full-coverage no\n{config}"
        );
        let node = Redis::start_with(flavour, &config);
        node.run::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", self.nodes.len() + 1));
        for (other, bus) in self.nodes.iter().zip(&self.buses) {
            node.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", other.port));
        }
        self.buses.push(bus);
        self.nodes.push(node);
        &self.nodes[self.nodes.len() - 1]
    }

    fn wait_until_up(&self) {
        let is_up = |node: &Redis| {
            let info: String = node.run("CLUSTER INFO");
            let knows_all = format!("cluster_known_nodes:{}", self.nodes.len());
            ["cluster_state:ok", "cluster_slots_ok:16384", &knows_all]
                .iter()
                .all(|fact| info.contains(fact))
        };
        wait_until("the Cluster", || self.nodes.iter().all(is_up));
    }

    /// Adds a replica of one node, and returns when it has caught up.
    pub fn add_replica(&mut self, flavour: Flavour, of: usize) {
        let primary: String = self.nodes[of].run("CLUSTER MYID");
        let replica = self.add_node(flavour, "");
        wait_until("the primary to be known", || {
            replica.try_run::<()>(&format!("CLUSTER REPLICATE {primary}")).is_ok()
        });
        wait_until("the replica", || is_in_step(replica));
        wait_until("all to know", || {
            self.nodes.iter().all(|node| node.run::<String>("CLUSTER NODES").contains("slave"))
        });
    }

    /// One node's address, as a managed service would give it.
    pub fn url(&self) -> String {
        self.nodes[0].url()
    }

    /// Moves every slot that holds keys from one node to another, a key at a time. `pause` is called
    /// at each stage.
    pub fn migrate(&self, from: usize, to: usize, mut pause: impl FnMut()) {
        let (source, target) = (&self.nodes[from], &self.nodes[to]);
        let [source_id, target_id] =
            [source, target].map(|node| node.run::<String>("CLUSTER MYID"));
        while let Some(key) = source.run::<Option<String>>("RANDOMKEY") {
            let slot: u16 = source.run(&format!("CLUSTER KEYSLOT {key}"));
            target.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
            source.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));
            pause();
            while let Some(key) =
                source.run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1")).pop()
            {
                source.run::<Value>(&format!("MIGRATE 127.0.0.1 {} {key} 0 10000", target.port));
                pause();
            }
            for node in [target, source] {
                node.run::<()>(&format!("CLUSTER SETSLOT {slot} NODE {target_id}"));
            }
        }
    }
}

fn is_in_step(replica: &Redis) -> bool {
    replica.run::<String>("INFO replication").contains("master_link_status:up")
}

/// A primary, its replica, and a Sentinel that watches them.
pub struct Sentinels {
    /// The first primary.
    pub primary: Redis,
    /// The one that takes over.
    pub replica: Redis,
    /// Enough to fail over by itself.
    pub sentinel: Redis,
}

impl Sentinels {
    /// Returns once the Sentinel could fail over.
    pub fn start() -> Self {
        let primary = Redis::start();
        let replica =
            Redis::start_with(Flavour::Redis7, &format!("replicaof 127.0.0.1 {}", primary.port));
        wait_until("the replica", || is_in_step(&replica));
        let config = format!(
            "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 2000",
            primary.port
        );
        let sentinel = Redis::start_with(Flavour::Redis7, &config);
        wait_until("the Sentinel to see the replica", || {
            let replicas: Vec<Vec<String>> = sentinel.run("SENTINEL REPLICAS main");
            replicas.concat().windows(2).any(|field| field == ["master-link-status", "ok"])
        });
        Self { primary, replica, sentinel }
    }

    /// It names a Sentinel that is down first, as a real list may.
    pub fn url(&self) -> String {
        format!("redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main", free_port(), self.sentinel.port)
    }

    /// Returns once the Sentinel names the replica as primary.
    pub fn wait_for_failover(&self) {
        wait_until("the failover", || {
            self.sentinel.run::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main").1
                == self.replica.port
        });
    }
}
