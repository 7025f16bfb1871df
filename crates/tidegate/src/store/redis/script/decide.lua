
-- One call makes many decisions in order. A decision charges all its counters or none. Each string
-- key is read once and written once, however many decisions it is in.
--
-- ARGV[1] is the time and whether it is virtual, the deadline, the spare life of a key, and the rules.
-- ARGV[2] is the decisions. `wire.rs` writes both, and reads the answer.

local answer = { pack(">I7", now) }
-- The node has given up on this call and decided without it.
if deadline > 0 and now > deadline then
  return answer[1]
end

local rules, cursor = {}, rules_start
for nth = 1, rule_count do
  local kind, a, b, c, d, e
  kind, a, b, c, d, e, cursor = unpack_from(">BI7I7I7I7I7", ARGV[1], cursor)
  if kind == 1 then
    local step = floor(max(10e6, min(16 * b / a, 3600e6)))
    rules[nth] =
      { algorithm = bucket, tokens = a, micros = b, burst = c, ceiling = d, ceiling_parts = e, step = step }
  elseif kind == 2 then
    rules[nth] = { algorithm = fixed, limit = a, ends = now - now % b + b }
  elseif kind == 3 then
    -- Lua knows no time zones. The node sends where the windows around its guess of the time end.
    if now < b or now >= e then
      return answer[1]
    end
    rules[nth] = { algorithm = fixed, limit = a, ends = now < c and c or now < d and d or e }
  elseif kind == 4 then
    rules[nth] = { algorithm = sliding, limit = a, period = b, slices = c }
  else
    rules[nth] = { algorithm = kind == 6 and short, limit = a, period = b }
  end
end

local CHARGE, SHADOW, LEASE, REFUND, ASK, FORCE, PEEK, WITHDRAW = 0, 1, 2, 3, 4, 5, 6, 7
local CLEAR, RESTORE, DEBT = 8, 9, 10
local REFUSED, FITS, FITS_WITH_LEASE, UNREADABLE, ABSENT = "\0", "\1", "\2", "\3", "\0"
-- This comes before the verdict of a counter that did not exist.
local WAS_ABSENT = "\4"

local values = #KEYS > 0 and call("MGET", unpack(KEYS))
local lives, logs = {}, {}
-- About the counters of the decision at hand. Reused, as making tables is much of a call's time.
local keys, rules_of, costs, keeps, fits, charged, charged_lives, leased = {}, {}, {}, {}, {}, {}, {}, {}

local function read_log(rule, key)
  if not logs[key] then
    local readable, seen = pcall(log.read, rule, KEYS[key])
    logs[key] = readable and seen or nil
  end
  return logs[key]
end

-- Leaves a counter in place with nothing used, because nodes take a missing one for lost and put it back.
local function clear(rule, key)
  local life = call("PTTL", KEYS[key]) * 1000
  if not rule.algorithm and life ~= -2000 then
    log.empty(rule, KEYS[key])
    logs[key] = nil
  elseif rule.algorithm and (values[key] or life ~= -2000) then
    values[key] = rule.algorithm == bucket and bucket_value(rule, nil, now, 0, 0) or hits_value(0, "")
    lives[key] = max(life, lives[key] or 0)
  end
end

-- Past usage goes into a sliding limit at its own time, so that it stops counting when it would have. For
-- that, `now` is set back until the end of the decision, of which this must be the last counter.
local real_now = now
local function backdate(rule, key, stamp)
  if rule.period then
    now, logs[key] = min(now, stamp), nil
  end
end

local decisions, length = ARGV[2], 1
cursor = 1
local last_byte = #decisions
while cursor <= last_byte do
  local count, all_fit, all_readable = 0, true, true
  repeat
    local more, action, key, rule, cost, keep, receipt, turn, lease
    more, action, key, rule, cost, keep, cursor = unpack_from(">BBI2I2I7I7", decisions, cursor)
    rule = rules[rule]
    if action == LEASE then
      lease = {}
      lease.wanted, lease.least, lease.divisor, cursor = unpack_from(">I7I7I7", decisions, cursor)
    elseif action == REFUND then
      receipt, cursor = unpack_from(">I7", decisions, cursor)
    elseif action == WITHDRAW then
      receipt, turn, cursor = unpack_from(">I7I7", decisions, cursor)
    elseif action == FORCE then
      keep = -keep
    elseif action == CLEAR then
      local marker
      marker, cursor = unpack_from(">I7", decisions, cursor)
      values[marker], lives[marker] = cleared_marker(), MARKER_LIFE
      clear(rule, key)
    elseif action == DEBT then
      local stamp
      stamp, cursor = unpack_from(">I7", decisions, cursor)
      keep = -keep
      backdate(rule, key, stamp)
    elseif action == RESTORE then
      local marker, known_at, known_on, survived, stamp
      marker, known_at, known_on, survived, stamp, cursor = unpack_from(">I7I7I7I7I7", decisions, cursor)
      cost, stamp, values[marker] = restoration(values[marker], cost, known_at, known_on, survived, stamp)
      lives[marker], keep = MARKER_LIFE, -MAX_COUNT
      if cost < 0 then
        cost, receipt = -cost, stamp
      elseif cost > 0 then
        backdate(rule, key, stamp)
      end
    end
    -- A refund follows a guard that lets it happen only once.
    if receipt and not all_fit then
      cost = 0
    end

    local algorithm = rule.algorithm
    local fit, value, life, if_charged, life_if_charged, extra
    if algorithm and receipt then
      value, life = algorithm.refund(rule, values[key], cost, receipt, turn)
      fit, cost = value ~= nil or nil, 0
    elseif algorithm then
      fit, value, life, if_charged, life_if_charged, extra =
        algorithm.take(rule, values[key], cost, keep, lease)
    elseif receipt then
      pcall(log.refund, rule, KEYS[key], cost, receipt)
      logs[key] = nil
      fit, cost = read_log(rule, key) and true, 0
    else
      local seen = read_log(rule, key)
      if seen then
        fit, cost = admit(cost, keep, rule.limit - seen.used, seen.used)
      end
    end
    if life and action ~= PEEK then
      values[key], lives[key] = value, life
    end
    if if_charged and action == CHARGE and more == 0 and count == 0 then
      -- A lone counter that fits has no others to wait for.
      answer[length + 1], answer[length + 2] = values[key] and FITS or WAS_ABSENT .. FITS, if_charged
      values[key], lives[key] = if_charged, life_if_charged == AS_IT_IS and lives[key] or life_if_charged
      length = length + 2
      break
    end
    count = count + 1
    keys[count], rules_of[count], costs[count], keeps[count], fits[count] = key, rule, cost, keep, fit
    charged[count], charged_lives[count], leased[count] = if_charged, life_if_charged, extra
    all_fit = all_fit and (fit or action == SHADOW) and action ~= ASK and action ~= PEEK
    all_readable = all_readable and fit ~= nil
  until more == 0

  if not all_readable then
    length, count = length + 1, 0
    answer[length] = UNREADABLE
  end
  for nth = 1, count do
    local key, rule, fit = keys[nth], rules_of[nth], fits[nth]
    local verdict, value = fit and FITS or REFUSED, values[key]
    local was_absent = not value
    if not rule.algorithm then
      was_absent = logs[key].is_absent
      if all_fit and fit and costs[nth] > 0 then
        log.charge(rule, KEYS[key], logs[key], costs[nth])
      end
      if now ~= real_now then
        now, logs[key] = real_now, nil
        read_log(rule, key)
      end
      local needed = max(costs[nth], 1) + max(keeps[nth], 0)
      local readable, sketch = pcall(log.sketch, rule, KEYS[key], logs[key], needed)
      value = readable and sketch
    elseif all_fit and charged[nth] then
      local life = charged_lives[nth]
      value = charged[nth]
      values[key], lives[key] = value, life == AS_IT_IS and lives[key] or life
      if leased[nth] > 0 then
        verdict = FITS_WITH_LEASE .. pack(">I7", leased[nth])
      end
    end
    answer[length + 1], answer[length + 2] = was_absent and WAS_ABSENT .. verdict or verdict, value or ABSENT
    length = length + 2
  end
  now = real_now
end

-- Redis 8.4 and Valkey 9.1 can write many keys, with a time to live, in one command.
local function can_write_many()
  local is_known, is_allowed = pcall(redis.acl_check_cmd, "MSETEX", "1", KEYS[1], "", "KEEPTTL")
  return is_known and is_allowed
end

if #KEYS >= 8 and #KEYS <= 1000 and redis.REDIS_VERSION_NUM >= 0x70200 and can_write_many() then
  local by_life = {}
  for key, life in pairs(lives) do
    life = life ~= AS_IT_IS and time_to_live(life)
    local words = by_life[life] or {}
    local count = #words
    by_life[life], words[count + 1], words[count + 2] = words, KEYS[key], values[key]
  end
  for life, words in pairs(by_life) do
    local count = #words
    words[count + 1], words[count + 2] = life and "PX" or "KEEPTTL", life or nil
    call("MSETEX", count / 2, unpack(words))
  end
else
  for key, life in pairs(lives) do
    if life == AS_IT_IS then
      -- The value is as long as the one it replaces.
      call("SETRANGE", KEYS[key], "0", values[key])
    else
      call("PSETEX", KEYS[key], time_to_live(life), values[key])
    end
  end
end
return table.concat(answer)
