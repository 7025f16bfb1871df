# Run with: tidegate test examples/helloworld.test.yaml

- name: an address gets 60 requests in any minute
  policy: helloworld.yaml
  steps:
    - {at: 50s, request: {ip: 192.0.2.1}, times: 60, every: 500ms, expect: {allowed: 60}}
    - {request: {ip: 192.0.2.1}, expect: {status: 429, limit: anonymous, retry_after: 30500ms}}
    - {request: {ip: 192.0.2.1, header.x-api-key: k-invented}, expect: {status: 429}}
    - {request: {ip: 192.0.2.1, path: /health}, expect: {status: 200}}
    - {request: {ip: 192.0.2.2}, expect: {status: 200, remaining: 59}}

- name: a registered user bursts to 600, then gets five a second
  policy: helloworld.yaml
  steps:
    - {request: {ip: 192.0.2.1, header.x-api-key: k-bob}, times: 700, expect: {allowed: 600, limit: per-user}}
    - {at: 1s, request: {ip: 192.0.2.1, header.x-api-key: k-bob}, times: 10, expect: {allowed: 5}}

- name: an important user gets more, but nobody gets past the total
  policy: helloworld.yaml
  steps:
    - {request: {header.x-api-key: k-alice}, times: 1200, expect: {allowed: 1000, limit: total}}
    - {at: 1s, request: {header.x-api-key: k-alice}, times: 1200, expect: {allowed: 1000}}

- name: under pressure the total falls to 500 a second, and then comes back
  policy: helloworld.yaml
  steps:
    - {request: {header.x-api-key: k-alice}, times: 250, every: 20ms, takes: 800ms, expect: {allowed: 250}}
    - {at: 6500ms, request: {header.x-api-key: k-alice}, times: 1200, expect: {allowed: 500, limit: total}}
    - {at: 30s, request: {header.x-api-key: k-alice}, times: 1200, expect: {allowed: 1000}}
