global: {scrape_interval: 5s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: tidegate
    static_configs: [{targets: ["tidegate:8082"]}]
