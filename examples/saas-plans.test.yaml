# Run with: tidegate test examples/saas-plans.test.yaml

- name: each plan has its rate, and an unknown key has none
  policy: saas-plans.yaml
  steps:
    - {request: {header.x-api-key: k-initech}, times: 600, expect: {allowed: 5}}
    - {request: {header.x-api-key: k-acme}, times: 600, expect: {allowed: 50}}
    - {request: {header.x-api-key: k-invented}, expect: {status: 403}}

- name: the free quota runs out, and comes back on the first of the month in New York
  start: 2027-01-31T05:00:00Z
  policy: saas-plans.yaml
  steps:
    - {request: {header.x-api-key: k-initech}, times: 1001, every: 1s, expect: {allowed: 1000, limit: monthly-quota, retry_after: 85400s}}
    - {at: 24h, request: {header.x-api-key: k-initech}, expect: {allowed: 1}}
