limits:
  - {name: bucket, key: a, rate: 5/h}
  - {name: calendar, key: b, rate: 5/month, timezone: Asia/Tokyo}
  - {name: log, key: c, rate: 5/h, algorithm: sliding_log}
  - {name: slices, key: d, rate: 5/h, algorithm: sliding_window}
  - {name: jail, key: e, rate: 1/min, ban: {after: 1, within: 1h, for: 2h}}
  - {name: permits, key: f, concurrency: 2, hold: 1day}

