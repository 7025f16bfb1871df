# Run with: tidegate test examples/outbound-sms.test.yaml

- name: messages leave a tenth of a second apart
  policy: outbound-sms.yaml
  steps:
    - {request: {kind: news}, times: 301, expect: {allowed: 301, delay: 30s}}
    - {request: {kind: news}, expect: {status: 429, retry_after: 100ms}}

- name: nobody is sent more than five an hour
  policy: outbound-sms.yaml
  steps:
    - {request: {to: +15550100}, cost: 2, times: 9, every: 1m, expect: {allowed: 5, limit: per-recipient}}

- name: a campaign leaves the last fifth of the budget for one-time codes
  policy: outbound-sms.yaml
  steps:
    - {request: {kind: news}, cost: 100, times: 50, every: 10s, expect: {allowed: 40, limit: daily-budget, remaining: 0}}
    - {at: 1h, request: {kind: one-time-code}, cost: 100, times: 50, every: 10s, expect: {allowed: 10}}
