# Queues for permits, settling, bans and moving rates. Run with `tidegate test`.

- name: a queue is served in order, is bounded, and gives up on time
  policy: {limits: [{name: l, concurrency: 1, queue: 3, max_wait: 2500ms}]}
  steps:
    - {request: {}, takes: 1s, expect: {delay: 0ms}}
    - {request: {}, takes: 1s, expect: {allowed: 1, delay: 1s}}
    - {request: {}, takes: 1s, expect: {allowed: 1, delay: 2s}}
    - {request: {}, takes: 1s, expect: {allowed: 0, status: 503, delay: 2500ms, retry_after: 1s}}
    - {request: {}, takes: 1s, expect: {allowed: 0, delay: 0ms}}
    - {at: 3s, request: {}, times: 2, takes: 1s, expect: {allowed: 2, delay: 1s}}

- name: a small request does not jump a large one in the queue
  policy: {limits: [{name: l, concurrency: 3, cost: size, queue: 9}]}
  steps:
    - {request: {size: 2}, takes: 1s}
    - {request: {size: 3}, takes: 1s, expect: {delay: 1s}}
    - {request: {size: 1}, takes: 1s, expect: {delay: 2s}}
    - {request: {size: 4}, expect: {delay: 0ms, retry_after: never}}

- name: important traffic goes first, and takes the place of the last in a full queue
  policy: {limits: [{name: l, concurrency: 1, queue: 2, reserve: {match: {tier: paid}, share: 10%}}]}
  steps:
    - {request: {}, takes: 1s}
    - {request: {}, takes: 1s, expect: {allowed: 1, delay: 2s}}
    - {request: {}, takes: 1s, expect: {allowed: 0, delay: 500ms}}
    - {at: 500ms, request: {tier: paid}, takes: 1s, expect: {allowed: 1, delay: 500ms}}

- name: a request can wait for one permit and then for another
  policy: {limits: [{name: user, key: user, concurrency: 1, queue: 5}, {name: all, concurrency: 2, queue: 5}]}
  steps:
    - {request: {user: a}, takes: 1s}
    - {request: {user: b}, takes: 3s}
    - {request: {user: c}, takes: 1s, expect: {delay: 1s}}
    - {request: {user: b}, takes: 1s, expect: {allowed: 1, delay: 3s}}
    - {request: {user: a}, takes: 1s, expect: {allowed: 1, delay: 2s}}

- name: a keyed permit refuses with 429, has tiers, and lapses if nobody renews it
  policy:
    limits: [{name: l, key: user, concurrency: 1, hold: 10s, overrides: [{match: {user: big}, concurrency: 3}]}]
  steps:
    - {request: {user: a}, times: 5, takes: 1h, expect: {allowed: 1, status: 429}}
    - {request: {user: big}, times: 5, takes: 1h, expect: {allowed: 3}}
    - {at: 9999ms, request: {user: a}, expect: {allowed: 0}}
    - {at: 10s, request: {user: a}, takes: 2h, expect: {allowed: 1}}

- name: the end of a request whose permit has lapsed frees nobody else's
  policy: {limits: [{name: l, concurrency: 1, hold: 10s}]}
  steps:
    - {request: {}, takes: 12s}
    - {at: 11s, request: {}, takes: 5s, expect: {allowed: 1}}
    - {at: 13s, request: {}, expect: {allowed: 0}}

- name: a permit is taken after a bucket's delay, and without one the bucket is given back
  policy: {limits: [{name: pace, rate: 1/s, queue: 5}, {name: quota, rate: 9/day}, {name: slots, concurrency: 1}]}
  steps:
    - {request: {}, takes: 1500ms, expect: {delay: 0ms}}
    - {request: {}, expect: {allowed: 0, limit: slots, delay: 1s}}
    - {request: {}, expect: {allowed: 1, delay: 2s}}
    - {at: 1m, request: {}, times: 9, every: 2s, expect: {allowed: 7, limit: quota}}

- name: permits are kept across a reload, and a raise lets the queue in
  policy: {limits: [{name: l, concurrency: 1, queue: 5}]}
  steps:
    - {request: {}, takes: 4s}
    - {request: {}, takes: 4s, expect: {allowed: 1, delay: 1s}}
    - {at: 1s, reload: {limits: [{name: first, rate: 99/s}, {name: l, concurrency: 2}]}}
    - {request: {}, expect: {allowed: 0}}
    - {at: 5s, request: {}, times: 3, takes: 1s, expect: {allowed: 2}}

- name: a probe that another limit refuses does not wedge the breaker
  policy:
    limits:
      - {name: breaker, breaker: {min_calls: 2, open_for: 5s}}
      - {name: rate, key: user, rate: 1/h}
  steps:
    - {request: {user: a}, outcome: error}
    - {request: {user: b}, outcome: error}
    - {at: 1s, request: {user: c}, expect: {status: 503, limit: breaker, retry_after: 4s}}
    - {at: 5s, request: {user: a}, expect: {status: 429}}
    - {request: {user: c}, takes: 1h, expect: {allowed: 1}}
    - {request: {user: d}, expect: {status: 503}}
    - {at: 10s, request: {user: d}, expect: {allowed: 1}}
    - {request: {}, times: 9, takes: 1s, expect: {allowed: 9}}

- name: each key has its own breaker, and slow calls open it
  policy: {limits: [{name: l, key: host, breaker: {slow: 1s, min_calls: 3}}]}
  steps:
    - {request: {host: a}, times: 3, takes: 2s}
    - {at: 2s, request: {host: a}, expect: {status: 503}}
    - {request: {host: b}, expect: {status: 200}}

- name: settling goes into debt, and gives nothing back to a window that has ended
  policy:
    limits:
      - {name: bucket, match: {on: bucket}, rate: 10/s}
      - {name: window, match: {on: window}, rate: 100/min, algorithm: fixed_window}
      - {name: log, match: {on: log}, rate: 100/min, algorithm: sliding_log}
  steps:
    - {request: {on: bucket}, final_cost: 30}
    - {request: {on: bucket}, expect: {allowed: 0, retry_after: 2100ms}}
    - {at: 50s, request: {on: window}, cost: 100, takes: 20s, final_cost: 1}
    - {request: {on: log}, cost: 100, takes: 20s, final_cost: 1}
    - {at: 60s, request: {on: window}, cost: 100, expect: {allowed: 1}}
    - {at: 71s, request: {on: window}, expect: {allowed: 0}}
    - {request: {on: log}, expect: {allowed: 1, remaining: 98}}

- name: counting errors leaves a bucket whole however many succeed
  policy: {limits: [{name: l, rate: 10/s, count: errors}]}
  steps:
    - {request: {}, times: 500, every: 1ms, takes: 5ms, expect: {allowed: 500}}
    - {at: 2s, request: {}, times: 20, outcome: error, expect: {allowed: 10}}

- name: refusals during a ban do not extend it, and the count starts again after it
  policy: {limits: [{name: l, key: ip, rate: 1/min, ban: {after: 2, within: 1h, for: 10m}}]}
  steps:
    - {request: {ip: 192.0.2.1}, times: 2, expect: {allowed: 1, retry_after: 1m}}
    - {request: {ip: 192.0.2.1}, expect: {status: 429, retry_after: 10m, remaining: 0}}
    - {request: {ip: 192.0.2.2}, expect: {allowed: 1}}
    - {at: 9m, request: {ip: 192.0.2.1}, times: 9, expect: {allowed: 0, retry_after: 1m}}
    - {at: 10m, request: {ip: 192.0.2.1}, times: 2, expect: {allowed: 1, retry_after: 1m}}

- name: a rate warms up from a third
  policy: {limits: [{name: l, rate: 300/s, warm_up: 30s}]}
  steps:
    - {request: {}, times: 400, expect: {allowed: 100}}
    - {at: 15s, request: {}, times: 400, expect: {allowed: 200}}
    - {at: 30s, request: {}, times: 400, expect: {allowed: 300}}

- name: errors and a long queue each lower a rate
  policy:
    limits:
      - {name: errors, match: {on: errors}, rate: 100/s, adapt: {floor: 10/s, errors: 10%}}
      - {name: queue, match: {on: queue}, rate: 100/s, adapt: {floor: 40/s, queue: 5}}
  steps:
    - {request: {on: queue}, times: 6, takes: 10s}
    - {request: {on: errors}, times: 50, every: 100ms, response_status: 500}
    - {at: 6s, request: {on: errors}, times: 100, expect: {allowed: 10}}
    - {request: {on: queue}, times: 100, expect: {allowed: 40}}
    - {at: 1m, request: {on: errors}, times: 200, expect: {allowed: 100}}
    - {request: {on: queue}, times: 200, expect: {allowed: 100}}

- name: auto refuses nothing below its maximum to a backend that keeps up, and falls to its minimum when calls time out
  policy: {limits: [{name: l, concurrency: {min: 2, max: 100}}]}
  steps:
    - {request: {}, times: 200, takes: 100ms, expect: {allowed: 100, status: 503}}
    - {at: 1s, request: {}, times: 1500, every: 2ms, takes: 100ms, expect: {allowed: 1500}}
    - {at: 10s, request: {}, times: 30, takes: 900ms, response_status: 504}
    - {at: 10950ms, request: {}, times: 30, takes: 100ms, expect: {allowed: 2}}

- name: a rate that is warming up is given back and settled too
  policy: {limits: [{name: l, rate: 6/10min, warm_up: 1h, count: {status: [401]}}]}
  steps:
    - {request: {}, times: 10, every: 1s, takes: 1ms, response_status: 200, expect: {allowed: 10}}

- name: a rate that is warming up refuses for no longer than that lasts
  policy: {limits: [{name: l, rate: 90/day, algorithm: sliding_log, warm_up: 30s}]}
  steps:
    - {request: {}, cost: 50, expect: {allowed: 0, retry_after: 30s}}
    - {request: {}, cost: 91, expect: {allowed: 0, retry_after: never}}
    - {request: {}, times: 31, expect: {allowed: 30, retry_after: 30s}}

- name: refusals while warming up lead to a ban
  policy: {limits: [{name: l, key: user, rate: 6/min, warm_up: 1h, ban: {after: 3, within: 1h, for: 2h}}]}
  steps:
    - {request: {user: a}, times: 9, expect: {allowed: 2, retry_after: 2h}}

- name: a request that cannot fit in a queue pushes nobody out of it
  policy: {limits: [{name: l, concurrency: 3, cost: size, queue: 3, reserve: {match: {tier: paid}, share: 10%}}]}
  steps:
    - {request: {size: 3, tier: paid}, takes: 1s}
    - {request: {size: 2, tier: paid}, takes: 1s}
    - {request: {size: 1}, takes: 1s, expect: {allowed: 1}}
    - {request: {size: 2, tier: paid}, expect: {allowed: 0}}
