# Add this to `rule_files`, and scrape each server's admin port.
groups:
  - name: tidegate
    rules:
      - alert: TidegateRefusingMany
        expr: |
          sum by (job) (rate(tidegate_requests_total{status="429"}[5m]))
            / sum by (job) (rate(tidegate_requests_total[5m])) > 0.1
          and sum by (job) (rate(tidegate_requests_total[5m])) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than a tenth of requests get 429. `tidegate admin status` says who.
      - alert: TidegateBackendErrors
        expr: |
          sum by (job) (rate(tidegate_backend_responses_total{class=~"5xx|failed"}[5m]))
            / sum by (job) (rate(tidegate_backend_responses_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 5% of the backend's answers are errors.
      - alert: TidegateRedisDown
        expr: tidegate_redis_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Redis cannot be reached, and on_store_error decides.
      - alert: TidegateReloadFailed
        expr: tidegate_reload_ok == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The policy's file is invalid. The old policy is in force, and a restart would fail.
      - alert: TidegateBreakerOpen
        expr: max_over_time(tidegate_breakers_open[1m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The breaker {{ $labels.limit }} keeps refusing requests.
      - alert: TidegateLimitNotEnforced
        expr: rate(tidegate_skipped_total{reason="no_outcome"}[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The limit {{ $labels.limit }} matches requests whose gateway does not report how they end, or what they cost.
      - alert: TidegateReportsLost
        expr: |
          sum by (job) (rate(tidegate_tickets_total{end="lapsed"}[5m]))
            / sum by (job) (rate(tidegate_tickets_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than 5% of tickets are not finished within their hold. A gateway's reports may not be arriving.
