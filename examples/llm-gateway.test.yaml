# Run with: tidegate test examples/llm-gateway.test.yaml

- name: an estimate that was too low is paid for afterwards
  policy: llm-gateway.yaml
  steps:
    - {request: {team: search, header.x-estimated-tokens: 100}, takes: 6s, final_cost: 150100, expect: {allowed: 1}}
    - {at: 6s, request: {team: search, header.x-estimated-tokens: 10000}, expect: {status: 429, limit: tokens, retry_after: 36s}}
    - {request: {team: support, header.x-estimated-tokens: 10000}, expect: {allowed: 1}}

- name: a team has eight streams, and others wait for five seconds
  policy: llm-gateway.yaml
  steps:
    - {request: {team: search}, times: 30, takes: 4s, expect: {allowed: 16, status: 429, limit: streams}}

- name: a failing provider is left alone for a while
  policy: llm-gateway.yaml
  steps:
    - {request: {team: search}, times: 20, every: 1s, response_status: 502, expect: {allowed: 10, status: 503, retry_after: 5s}}
    - {at: 24s, request: {team: search}, times: 5, expect: {allowed: 5}}
