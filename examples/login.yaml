# yaml-language-server: $schema=../docs/policy.schema.json
# Login protection: only failed attempts count, and an address that keeps trying is banned.
# The application knows the account, so it asks /v1/check and then gives the status to /v1/finish.

limits:
  - name: failures-per-address
    match: {action: login}
    key: ip
    rate: 10/10min
    algorithm: sliding_log
    count: {status: [401, 403]}
    ban: {after: 5, within: 1h, for: 1h}

  # No ban here, or anyone could lock a victim out.
  - name: failures-per-account
    match: {action: login}
    key: account
    rate: 5/15min
    algorithm: sliding_log
    count: {status: [401, 403]}
