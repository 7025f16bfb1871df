
-- The sliding log: a list of entries, each a time, its hits, and the running total of hits up to
-- and including them. Searching and trimming a list stay quick at millions of entries.
--
-- Unlike the other algorithms it works on its key, and raises an error if it cannot read it.

local log = {}
local LOG_VALUE = ">BBI7I7I7"
local WRAP = 2 ^ 52
-- A refund rewrites every later entry, so one that comes after this many is not made.
local REFUND_REACH = 2000

local function log_entry(key, index)
  local element = call("LINDEX", key, index)
  local format, kind, at, hits, running = unpack_from(LOG_VALUE, element)
  assert(format == FORMAT and kind == LOG_ENTRY)
  return { index = index, at = at, hits = hits, running = running }
end

-- The first entry from `first` on that `reaches`, given that `last` does. It is usually near.
local function log_search(key, first, last, reaches)
  if reaches(first) then
    return first
  end
  local stride = 1
  while last.index - first.index > 1 do
    local middle = log_entry(key, min(first.index + stride, floor((first.index + last.index) / 2)))
    if reaches(middle) then
      last = middle
    else
      first, stride = middle, stride * 2
    end
  end
  return last
end

-- The oldest and newest entries that still count, their total, and the time.
function log.read(rule, key)
  local length = call("LLEN", key)
  if length == 0 then
    return { used = 0, time = now, expired = 0, is_absent = true }
  end
  local newest = log_entry(key, length - 1)
  local time = max(now, newest.at)
  local function counts(entry)
    return entry.at > time - rule.period
  end
  if not counts(newest) then
    return { used = 0, time = time, expired = length }
  end
  local oldest = log_search(key, length > 1 and log_entry(key, 0) or newest, newest, counts)
  local used = (newest.running - oldest.running + oldest.hits) % WRAP
  return { oldest = oldest, newest = newest, used = used, time = time, expired = oldest.index }
end

-- `seen` is what `log.read` gave, and is brought up to date.
function log.charge(rule, key, seen, cost)
  local oldest, newest = seen.oldest, seen.newest
  if seen.expired > 0 then
    call("LTRIM", key, seen.expired, "-1")
    if newest then
      newest.index = newest.index - seen.expired
      oldest.index = 0
    end
  end
  local running = ((newest and newest.running or 0) + cost) % WRAP
  if newest and newest.at == seen.time then
    newest.hits, newest.running = newest.hits + cost, running
    call("LSET", key, "-1", pack(LOG_VALUE, FORMAT, LOG_ENTRY, newest.at, newest.hits, running))
  else
    newest = { index = newest and newest.index + 1 or 0, at = seen.time, hits = cost, running = running }
    call("RPUSH", key, pack(LOG_VALUE, FORMAT, LOG_ENTRY, newest.at, cost, running))
    call("PEXPIRE", key, time_to_live(seen.time - now + rule.period))
  end
  seen.oldest, seen.newest, seen.used, seen.expired = oldest or newest, newest, seen.used + cost, 0
  seen.is_absent = false
end

-- Redis keeps no empty list, and nodes take a missing key for a lost one. So one entry stays, with no hits.
function log.empty(rule, key)
  call("DEL", key)
  call("RPUSH", key, pack(LOG_VALUE, FORMAT, LOG_ENTRY, 0, 0, 0))
  call("PEXPIRE", key, time_to_live(rule.period))
end

function log.refund(rule, key, amount, charged_at)
  local seen = log.read(rule, key)
  if seen.used == 0 or seen.newest.at < charged_at then
    return
  end
  local entry = log_search(key, seen.oldest, seen.newest, function(entry)
    return entry.at >= charged_at
  end)
  if entry.at ~= charged_at or seen.newest.index - entry.index > REFUND_REACH then
    return
  end
  amount = min(amount, entry.hits)
  local rewritten = {}
  for nth, element in ipairs(call("LRANGE", key, entry.index, "-1")) do
    local _, _, at, hits, running = unpack_from(LOG_VALUE, element)
    hits = nth == 1 and hits - amount or hits
    if hits > 0 then
      rewritten[#rewritten + 1] = pack(LOG_VALUE, FORMAT, LOG_ENTRY, at, hits, (running - amount) % WRAP)
    end
  end
  if entry.index == 0 and #rewritten == 0 then
    log.empty(rule, key)
  elseif entry.index == 0 then
    call("DEL", key)
  else
    call("LTRIM", key, "0", entry.index - 1)
  end
  if #rewritten > 0 then
    call("RPUSH", key, unpack(rewritten))
    call("PEXPIRE", key, time_to_live(seen.newest.at - now + rule.period))
  end
end

-- The log in the form of a window's value, with only the entries that an answer depends on: the
-- oldest, the one whose going lets one more in, the one that lets `cost` in, and the newest. The
-- hits between are counted with the next entry kept.
function log.sketch(rule, key, seen, cost)
  if seen.used == 0 then
    return false
  end
  local base = seen.oldest.running - seen.oldest.hits
  local entries, entry, counted = "", seen.oldest, 0
  local over = seen.used - rule.limit
  for _, nth in ipairs({ 1, over + 1, over + cost, seen.used }) do
    if nth > counted and nth <= seen.used then
      entry = nth == seen.used and seen.newest or log_search(key, entry, seen.newest, function(later)
        return (later.running - base) % WRAP >= nth
      end)
      local through = (entry.running - base) % WRAP
      entries, counted = entries .. pack(">I7I7", entry.at, through - counted), through
    end
  end
  return hits_value(seen.used, entries)
end
