# Run with: tidegate test examples/login.test.yaml

- name: signing in often is fine
  policy: login.yaml
  steps:
    - {request: {action: login, ip: 192.0.2.1, account: ann}, times: 100, response_status: 200, expect: {allowed: 100}}

- name: guesses made all at once are no more than guesses made in turn
  policy: login.yaml
  steps:
    - {request: {action: login, ip: 192.0.2.1, account: ann}, times: 50, takes: 200ms, response_status: 401, expect: {allowed: 5}}
    - {at: 1s, request: {action: login, ip: 192.0.2.2, account: ann}, expect: {limit: failures-per-account, retry_after: 899s}}

- name: an address that keeps guessing is banned for an hour
  policy: login.yaml
  steps:
    - {request: {action: login, ip: 192.0.2.1}, times: 15, response_status: 401, expect: {allowed: 10, retry_after: 1h}}
    - {at: 59m, request: {action: login, ip: 192.0.2.1}, times: 20, expect: {allowed: 0, retry_after: 1m}}
    - {at: 1h, request: {action: login, ip: 192.0.2.1}, expect: {allowed: 1}}
