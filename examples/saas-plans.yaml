# yaml-language-server: $schema=../docs/policy.schema.json
# SaaS plans: a rate against bursts, and a monthly quota, in front of a backend whose
# capacity is found by itself. When that runs short, accounts share it by their plans.

attributes:
  account: {from: header.x-api-key, table: {k-acme: acme, k-globex: globex, k-initech: initech}}
  plan: {from: account, table: {acme: pro, globex: enterprise}, default: free}

limits:
  - name: rate
    key: account
    on_missing: deny
    rate: 5/s
    overrides:
      - {match: {plan: pro}, rate: 50/s}
      - {match: {plan: enterprise}, rate: 500/s}

  - name: monthly-quota
    key: account
    rate: 1k/month
    timezone: America/New_York
    overrides:
      - {match: {plan: pro}, rate: 100k/month}
      - {match: {plan: enterprise}, unlimited: true}

  - name: backend
    concurrency: auto
    fair_by: account
    overrides:
      - {match: {plan: pro}, weight: 4}
      - {match: {plan: enterprise}, weight: 10}
