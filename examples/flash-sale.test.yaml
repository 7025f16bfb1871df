# Run with: tidegate test examples/flash-sale.test.yaml

- name: a shopper who is not signed in, or keeps clicking, takes no place
  policy: flash-sale.yaml
  steps:
    - {request: {method: POST, path: /checkout}, expect: {status: 403}}
    - {request: {method: POST, path: /checkout, jwt.sub: ann}, times: 9, takes: 1s, expect: {allowed: 3, status: 429}}
    - {request: {method: GET, path: /products}, times: 500, expect: {allowed: 500}}

- name: members have places of their own
  policy: flash-sale.yaml
  steps:
    - {request: {method: POST, path: /checkout, jwt.sub: ann}, takes: 1s, expect: {limit: per-shopper}}
    - {request: {method: POST, path: /checkout, jwt.sub: bo, jwt.member: true}, cost: 0, times: 49, takes: 2s, expect: {allowed: 49, delay: 0ms}}
    - {request: {method: POST, path: /checkout, jwt.sub: cy}, takes: 1s, expect: {allowed: 1, delay: 2s}}
    - {request: {method: POST, path: /checkout, jwt.sub: di, jwt.member: true}, takes: 1s, expect: {allowed: 1, delay: 1s}}
