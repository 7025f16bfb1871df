# Matching, costs and the readings of a request. Run with `tidegate test`.

- name: values that look like numbers or booleans match as they were typed
  policy:
    deny: [{version: 1.10}, {phone: [+15550100, 007]}, {country: NO}, {flag: true}, {id: 12e4567}]
  steps:
    - {request: {version: 1.10}, expect: {status: 403}}
    - {request: {version: 1.1}, expect: {status: 200}}
    - {request: {phone: "+15550100"}, expect: {status: 403}}
    - {request: {phone: "007"}, expect: {status: 403}}
    - {request: {phone: 7}, expect: {status: 200}}
    - {request: {country: "NO"}, expect: {status: 403}}
    - {request: {flag: "true"}, expect: {status: 403}}
    - {request: {id: "12e4567"}, expect: {status: 403}}

- name: method, host, path and header names ignore case, and values do not
  policy:
    deny: {method: post, host: "*.Example.com", path: /Admin/*, header.X-Role: guest}
  steps:
    - {request: {method: Post, host: "A.example.COM.:8443", path: "/aDmin?x=1", header.x-ROLE: guest}, expect: {status: 403}}
    - {request: {method: POST, host: a.example.com, path: /admin, header.x-role: Guest}, expect: {status: 200}}
    - {request: {method: POST, host: a.example.com, path: /administer, header.x-role: guest}, expect: {status: 200}}

- name: a regex matches anywhere unless it is anchored
  policy:
    deny: [{header.user-agent: {regex: "bot|crawler"}}, {path: [/old, {regex: '^/v\d+/X$'}]}]
  steps:
    - {request: {header.user-agent: a robot}, expect: {status: 403}}
    - {request: {path: /v12/x}, expect: {status: 403}}
    - {request: {path: /api/v12/x}, expect: {status: 200}}

- name: what restricts holds under any reading of a path, and what exempts only under all
  policy:
    deny: [{path: /admin/*}]
    allow: [{path: /public/*}]
    limits:
      - name: l
        rate: 0/s
        except: {path: /free/*}
        overrides: [{match: {path: /cheap/*}, unlimited: true}]
  steps:
    - {request: {path: /public/../admin/x}, expect: {status: 403}}
    - {request: {path: /admin/../public/x}, expect: {status: 403}}
    - {request: {path: /admin%2Fx/../../public}, expect: {status: 403}}
    - {request: {path: /api/../public/x}, expect: {status: 429}}
    - {request: {path: /public/%2e%2e/api}, expect: {status: 429}}
    - {request: {path: /public%2Fx}, expect: {status: 429}}
    - {request: {path: /api/../free/x}, expect: {status: 429}}
    - {request: {path: /api/../cheap/x}, expect: {status: 429}}
    - {request: {path: /public/a%2Fb/./c}, expect: {status: 200}}
    - {request: {path: /free/x}, expect: {status: 200}}
    - {request: {path: /cheap/x}, expect: {status: 200}}

- name: a captured segment keeps its case, and each limit captures from its own pattern
  policy:
    attributes: {plan: {from: path.id, table: {Big: large}}}
    limits:
      - {name: orgs, match: {path: "/orgs/*/users/{id}"}, key: path.id, rate: 1/min}
      - name: users
        match: {path: "/users/{id}/*"}
        key: path.id
        rate: 1/min
        overrides: [{match: {plan: large}, rate: 3/min}]
  steps:
    - {request: {path: /USERS/Ann/posts}, expect: {allowed: 1, limit: users}}
    - {request: {path: /users/%41nn}, expect: {allowed: 0}}
    - {request: {path: /users/ann}, expect: {allowed: 1}}
    - {request: {path: /users/Ann/../new}, expect: {allowed: 0}}
    - {request: {path: /users/Big}, times: 5, expect: {allowed: 3}}
    - {request: {path: /orgs/x/users/Ann}, times: 2, expect: {allowed: 1, limit: orgs}}

- name: a decoy parameter or cookie does not hide the real one
  policy:
    attributes: {user: {from: [query.user, cookie.user]}}
    limits: [{name: l, key: user, rate: 1/min}]
  steps:
    - {request: {path: "/?user=ann"}, expect: {allowed: 1}}
    - {request: {path: "/?user=x1&user=ann"}, expect: {allowed: 0}}
    - {request: {path: "/?user=%61nn&user=x2"}, expect: {allowed: 0}}
    - {request: {path: "/?user=&user=ann"}, expect: {allowed: 0}}
    - {request: {header.cookie: "a=1; user=bo"}, expect: {allowed: 1}}
    - {request: {header.cookie: 'user=x3; user="b%6F"'}, expect: {allowed: 0}}

- name: a table gives one identity whichever source led to it, and a given name wins
  policy:
    attributes: {user: {from: [header.x-api-key, query.key], table: {k-1: ann}}}
    limits: [{name: l, key: user, rate: 3/min, on_missing: deny}]
  steps:
    - {request: {header.x-api-key: k-1}, expect: {remaining: 2}}
    - {request: {query.key: k-1}, expect: {remaining: 1}}
    - {request: {user: ann, header.x-api-key: other}, expect: {remaining: 0}}
    - {request: {header.x-api-key: invented}, expect: {status: 403, limit: l, retry_after: never}}
    - {request: {user: ""}, expect: {status: 403}}

- name: a table on the address takes the narrowest range
  policy:
    ipv6_prefix: 48
    attributes: {zone: {from: ip, table: {10.0.0.0/8: inside, 10.1.0.0/16: lab}, default: outside}}
    limits: [{name: l, key: ip, except: {zone: inside}, rate: 1/min}]
  steps:
    - {request: {ip: 10.2.0.1}, times: 3, expect: {allowed: 3}}
    - {request: {ip: 10.1.0.1}, times: 3, expect: {allowed: 1}}
    - {request: {ip: "2001:db8:0:1::1"}, expect: {allowed: 1}}
    - {request: {ip: "2001:db8:0:2::1"}, expect: {allowed: 0}}
    - {request: {ip: nowhere}, expect: {status: 400}}

- name: requests with no key can share one counter
  policy: {limits: [{name: l, key: [a, b], rate: 2/min, on_missing: shared}]}
  steps:
    - {request: {a: x}, expect: {remaining: 1}}
    - {request: {b: y}, expect: {remaining: 0}}
    - {request: {a: x, b: y}, expect: {remaining: 1}}

- name: a cost comes from the limit, an attribute or the request
  policy:
    limits:
      - {name: calls, rate: 100/min, cost: 1}
      - {name: tokens, rate: 10/min, cost: size}
  steps:
    - {request: {size: 4}, cost: 9, expect: {limit: tokens, remaining: 6}}
    - {request: {}, cost: 5, expect: {limit: tokens, remaining: 1}}
    - {request: {size: 1.5}, expect: {status: 400}}
    - {request: {size: -1}, expect: {status: 400}}
    - {request: {size: 99999999999999999999999}, expect: {retry_after: never}}
    - {request: {size: 0}, times: 5, expect: {allowed: 5, remaining: 1}}
    - {request: {size: 1}, expect: {allowed: 1}}
    - {request: {size: 0}, expect: {allowed: 0, retry_after: 6s}}

- name: a shadow limit neither denies, delays nor rejects
  policy:
    limits:
      - {name: a, key: user, on_missing: deny, rate: 1/s, shadow: true}
      - {name: b, cost: size, rate: 1/s, queue: 5, shadow: true}
  steps:
    - {request: {}, times: 3, expect: {allowed: 3, delay: 0ms}}
    - {request: {size: huge}, expect: {status: 200}}

- name: the longest wait decides a refusal, and the longest delay applies
  policy:
    limits:
      - {name: quick, algorithm: leaky_bucket, rate: 10/s, queue: 1}
      - {name: slow, algorithm: leaky_bucket, rate: 1/s, max_wait: 1s}
  steps:
    - {request: {}, times: 2, expect: {allowed: 2, delay: 1s, limit: quick}}
    - {request: {}, expect: {allowed: 0, retry_after: 1s, limit: slow}}

- name: a key keeps what it used when it moves between tiers
  policy:
    limits:
      - {name: l, key: user, rate: 5/h, burst: 8, overrides: [{match: {tier: paid}, rate: 10/h}]}
      - {name: w, key: org, rate: 5/day, overrides: [{match: {tier: paid}, rate: 7/day}]}
  steps:
    - {request: {user: a}, times: 9, expect: {allowed: 8}}
    - {request: {user: a, tier: paid}, times: 9, expect: {allowed: 2}}
    - {request: {org: a}, times: 9, expect: {allowed: 5}}
    - {request: {org: a, tier: paid}, times: 9, expect: {allowed: 2, retry_after: 24h}}

- name: a new algorithm, key or window period starts fresh, and blocking for a while does not
  policy: {limits: [{name: l, key: a, rate: 2/h}]}
  steps:
    - {request: {a: x, b: x}, times: 3, expect: {allowed: 2}}
    - reload: {limits: [{name: l, key: a, rate: 0/h}]}
    - {request: {a: x, b: x}, expect: {retry_after: never}}
    - reload: {limits: [{name: l, key: a, rate: 2/h}]}
    - {request: {a: x, b: x}, expect: {allowed: 0}}
    - reload: {limits: [{name: l, key: b, rate: 2/h}]}
    - {request: {a: x, b: x}, times: 3, expect: {allowed: 2}}
    - reload: {limits: [{name: l, key: b, rate: 2/h, algorithm: sliding_window}]}
    - {request: {a: x, b: x}, times: 3, expect: {allowed: 2}}
    - reload: {limits: [{name: l, key: b, rate: 3/h, algorithm: sliding_window, slices: 3}]}
    - {request: {a: x, b: x}, times: 3, expect: {allowed: 1}}
    - reload: {limits: [{name: l, key: b, rate: 3/2h, algorithm: sliding_window}]}
    - {request: {a: x, b: x}, times: 4, expect: {allowed: 3}}

- name: a reload does not forget who is waiting
  policy: {limits: [{name: l, algorithm: leaky_bucket, rate: 1/s, queue: 3}]}
  steps:
    - {request: {}, times: 4, expect: {allowed: 4, delay: 3s}}
    - reload: {limits: [{name: l, algorithm: leaky_bucket, rate: 1/s, queue: 4}]}
    - {request: {}, expect: {allowed: 1, delay: 4s}}

- name: a clock that steps back frees nothing
  policy: {limits: [{name: l, algorithm: fixed_window, rate: 1/min}]}
  steps:
    - {at: 90s, request: {}, expect: {allowed: 1}}
    - {at: 10s, request: {}, expect: {allowed: 0}}
    - {at: 100s, request: {}, expect: {allowed: 0, retry_after: 20s}}

- name: a trillion a year and a trillion a millisecond are both exact
  policy:
    limits:
      - {name: slow, match: {on: slow}, rate: 1000000000000/year, algorithm: token_bucket}
      - {name: fast, match: {on: fast}, rate: 1000000000001/ms}
  steps:
    - {request: {on: slow}, cost: 1000000000000, expect: {allowed: 1}}
    - {request: {on: fast}, cost: 1000000000001, expect: {allowed: 1}}
    - {at: 999us, request: {on: fast}, cost: 0, expect: {remaining: 999000000000}}
    - {at: 1s, request: {on: slow}, cost: 0, expect: {remaining: 31709}}

- name: a client that can pick its tier cannot refill its bucket by going there and back
  policy:
    limits:
      - name: l
        key: user
        rate: 100/h
        overrides: [{match: {path: /export}, rate: 2/h}, {match: {path: /ping}, rate: 100/s}]
  steps:
    - {request: {user: a, path: /}, times: 100, expect: {allowed: 100}}
    - {request: {user: a, path: /export}, expect: {allowed: 0, retry_after: 88m 48s}}
    - {request: {user: a, path: /}, expect: {allowed: 0, retry_after: 36s}}
    - {request: {user: a, path: /ping}, expect: {allowed: 0}}
    - {at: 1s, request: {user: a, path: /ping}, expect: {allowed: 1}}
    - {at: 2s, request: {user: a, path: /}, expect: {allowed: 0}}

- name: a decoy value escapes neither a stricter tier nor a queue, and refills nothing
  policy:
    attributes:
      user: {from: query.key, table: {k-1: ann, k-2: mal}}
      tier: {from: user, table: {ann: paid, mal: blocked}, default: free}
    limits:
      - name: l
        key: user
        rate: 2/h
        overrides: [{match: {tier: paid}, rate: 9/h}, {match: {tier: blocked}, rate: 0/s}]
      - {name: paced, key: query.job, algorithm: leaky_bucket, rate: 1/s}
  steps:
    - {request: {path: "/?key=k-2&key=junk"}, expect: {allowed: 0}}
    - {request: {path: "/?key=k-1"}, times: 9, expect: {allowed: 9}}
    - {request: {path: "/?key=k-1&key=junk"}, expect: {allowed: 0}}
    - {request: {path: "/?key=k-1"}, expect: {allowed: 0}}
    - {request: {path: "/?job=real"}, expect: {delay: 0ms}}
    - {request: {path: "/?job=decoy&job=real"}, expect: {delay: 1s}}

- name: odd spellings do not get past a rule
  policy:
    deny: [{path: {regex: "^/admin/.*$"}}, {path: /secret}, {host: [inner.example, "[::1]"]}]
  steps:
    - {request: {path: /admin/a%0Ab}, expect: {status: 403}}
    - {request: {path: /secret;v=1}, expect: {status: 403}}
    - {request: {path: '/public/..\secret'}, expect: {status: 403}}
    - {request: {host: "inner.example:80:80"}, expect: {status: 403}}
    - {request: {host: "[::1]:80"}, expect: {status: 403}}

- name: adding a source refills no other source's counters
  policy: {attributes: {who: {from: [a, ip]}}, limits: [{name: l, key: who, rate: 1/h}]}
  steps:
    - {request: {ip: 192.0.2.1}, expect: {allowed: 1}}
    - reload: {attributes: {who: {from: [a, b, ip]}}, limits: [{name: l, key: who, rate: 1/h}]}
    - {request: {ip: 192.0.2.1}, expect: {allowed: 0}}
