limits:
  - {name: per-ip, key: ip, rate: 60/min}
  - {name: per-user, key: user, rate: 300/min}
