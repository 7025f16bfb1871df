# Tidegate on Redis, with Prometheus and Grafana. Every port is published on loopback only.
#
#   TIDEGATE_TOKEN=$(openssl rand -hex 16) docker compose up
#
# Decisions are on 8080, 8081 and 8083, Prometheus on 9090 and Grafana on 3000. The log has the dashboard's link.
# Edit policy/policy.yaml, and it is in force within a second.
name: tidegate
services:
  tidegate:
    build: ../..
    environment:
      TIDEGATE_TOKEN: ${TIDEGATE_TOKEN:?set it to the token that callers are to send}
      TIDEGATE_REDIS: redis://redis:6379
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081", "127.0.0.1:8082:8082", "127.0.0.1:8083:8083", "127.0.0.1:8080:8080/udp"]
    # The folder, as an editor replaces the file.
    volumes: ["./policy:/etc/tidegate:ro"]
    tmpfs: ["/var/lib/tidegate:uid=65532"]
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 30s
    depends_on:
      redis: {condition: service_healthy}
  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes"]
    volumes: ["redis:/data"]
    healthcheck: {test: [CMD, redis-cli, ping], interval: 2s}
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/tidegate.json
    volumes:
      - ./datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ../grafana/tidegate.json:/etc/grafana/tidegate.json:ro
volumes:
  redis:
