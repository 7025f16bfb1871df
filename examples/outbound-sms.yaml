# yaml-language-server: $schema=../docs/policy.schema.json
# An SMS provider's quota, shared by many workers through Redis. Each worker asks /v1/check with
# {"attributes": {"to": NUMBER, "kind": KIND}, "cost": SEGMENTS}, waits out delay_ms, and sends.

limits:
  - name: provider-pace
    algorithm: leaky_bucket
    rate: 10/s
    max_wait: 30s

  # It costs money, so while Redis is down nothing is sent.
  - name: daily-budget
    rate: 5000/day
    reserve: {match: {kind: one-time-code}, share: 20%}
    on_store_error: deny

  - name: per-recipient
    key: to
    rate: 5/h
    algorithm: sliding_log
    cost: 1
