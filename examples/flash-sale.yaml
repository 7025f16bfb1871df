# yaml-language-server: $schema=../docs/policy.schema.json
# A flash sale: checkout takes 50 orders at once, others queue briefly, and members go first.

jwt: {jwks: https://login.example.com/.well-known/jwks.json}

limits:
  - name: per-shopper
    match: {method: POST, path: /checkout}
    key: jwt.sub
    on_missing: deny
    rate: 3/min

  - name: checkout
    match: {method: POST, path: /checkout}
    concurrency: 50
    queue: 200
    max_wait: 10s
    reserve: {match: {jwt.member: true}, share: 10%}
    fallback: {status: 503, body: '{"message":"We are very busy. Please try again."}'}
