# yaml-language-server: $schema=../docs/policy.schema.json
# The policy of `tidegate demo`.

attributes:
  # Only a key in the table names a user. An invented one leaves the caller anonymous.
  user: {from: header.x-api-key, table: {k-alice: alice, k-bob: bob, k-carol: carol}}
  tier: {from: user, table: {alice: important}, default: standard}

allow:
  - {path: /health}

limits:
  - name: anonymous
    except: {user: "*"}
    key: ip
    rate: 60/min
    algorithm: sliding_log

  - name: per-user
    key: user
    rate: 300/min
    burst: 600
    overrides:
      - {match: {tier: important}, rate: 3000/min, burst: 6000}

  - name: total
    rate: 1000/s
    # While the backend is slow or failing, the total falls to the floor.
    adapt: {floor: 500/s, latency: 500ms, errors: 10%}
    fallback: {status: 200, body: '{"message":"Hello (cached)"}'}

  # Reports are slow, and the backend makes few at once. Whoever floods them slows only themselves.
  - name: reports
    match: {path: /reports}
    concurrency: auto
    fair_by: user
    replaces: [per-user, total]
