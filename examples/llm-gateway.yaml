# yaml-language-server: $schema=../docs/policy.schema.json
# An LLM gateway: tokens are charged by estimate, and corrected to what the model reports.

attributes:
  team: {from: header.x-api-key, table: {k-search: search, k-support: support}}

limits:
  - name: tokens
    key: team
    on_missing: deny
    rate: 100k/min
    cost: header.x-estimated-tokens
    settle_from: header.x-tokens-used

  # An estimate that is too low runs into debt, but this bounds how many can at once.
  - name: streams
    key: team
    concurrency: 8
    queue: 16

  - name: provider
    breaker: {errors: 50%, slow: 30s, min_calls: 10, window: 1m, open_for: 15s}
