# promtool test rules alerts.test.yaml
# The job `sick` should fire every alert, and `well` none.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'tidegate_requests_total{job="sick", status="200"}', values: 0+800x15}
      - {series: 'tidegate_requests_total{job="sick", status="429"}', values: 0+200x15}
      - {series: 'tidegate_requests_total{job="well", status="200"}', values: 0+950x15}
      - {series: 'tidegate_requests_total{job="well", status="429"}', values: 0+50x15}
      - {series: 'tidegate_backend_responses_total{job="sick", class="2xx"}', values: 0+90x15}
      - {series: 'tidegate_backend_responses_total{job="sick", class="failed"}', values: 0+10x15}
      - {series: 'tidegate_backend_responses_total{job="well", class="2xx"}', values: 0+99x15}
      - {series: 'tidegate_backend_responses_total{job="well", class="5xx"}', values: 0+1x15}
      - {series: 'tidegate_redis_up{job="sick"}', values: 0x15}
      - {series: 'tidegate_redis_up{job="well"}', values: 1x15}
      - {series: 'tidegate_reload_ok{job="sick"}', values: 0x15}
      - {series: 'tidegate_reload_ok{job="well"}', values: 1x15}
      - {series: 'tidegate_breakers_open{job="sick", limit="orders"}', values: 1x15}
      - {series: 'tidegate_breakers_open{job="well", limit="orders"}', values: 0x15}
      - {series: 'tidegate_skipped_total{job="sick", limit="logins", reason="no_outcome"}', values: 0+5x15}
      - {series: 'tidegate_skipped_total{job="well", limit="logins", reason="missing_key"}', values: 0+5x15}
      - {series: 'tidegate_tickets_total{job="sick", end="lapsed"}', values: 0+10x15}
      - {series: 'tidegate_tickets_total{job="well", end="lapsed"}', values: 0+1x15}
      - {series: 'tidegate_tickets_total{job="well", end="finished"}', values: 0+99x15}
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="TidegateRefusingMany", job="sick"}', value: 1}
          - {labels: '{alertname="TidegateBackendErrors", job="sick"}', value: 1}
          - {labels: '{alertname="TidegateRedisDown", job="sick"}', value: 1}
          - {labels: '{alertname="TidegateReloadFailed", job="sick"}', value: 1}
          - {labels: '{alertname="TidegateBreakerOpen", job="sick"}', value: 1}
          - {labels: '{alertname="TidegateLimitNotEnforced", job="sick"}', value: 1}
          - {labels: '{alertname="TidegateReportsLost", job="sick"}', value: 1}
