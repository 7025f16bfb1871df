
-- Short logs: permits, and a ban's two tallies. They are sliding logs kept in the form of a window's
-- value, where taking an entry out of the middle is one splice and not a rewrite of a list.

local short = {}

-- The first entry stamped at or after `time`, or one past the last.
local function first_from(value, entries, time)
  local low, high = 1, entries + 1
  while low < high do
    local middle = floor((low + high) / 2)
    if entry_at(value, middle) >= time then
      high = middle
    else
      low = middle + 1
    end
  end
  return low
end

function short.take(rule, value, cost, keep)
  local entries, used = hits_head(value)
  if not entries then
    return
  end
  local newest, newest_hits = newest_entry(value, entries)
  local time = max(now, newest)
  local first = first_from(value, entries, time - rule.period + 1)
  for nth = 1, first - 1 do
    used = used - select(2, entry_at(value, nth))
  end
  local fits
  fits, cost = admit(cost, keep, rule.limit - used, used)
  if not fits or cost == 0 then
    return fits, value
  end
  local joins = newest == time
  local kept = entries_between(value, first, joins and entries - 1 or entries)
  kept = kept .. pack(">I7I7", time, joins and newest_hits + cost or cost)
  return true, value, nil, hits_value(used + cost, kept), time - now + rule.period, 0
end

function short.refund(rule, value, amount, charged_at)
  local entries, total = hits_head(value)
  local nth = entries and first_from(value, entries, charged_at)
  if nth and nth <= entries and entry_at(value, nth) == charged_at then
    local life = entry_at(value, entries) - now + rule.period
    return without_hits(value, entries, total, nth, amount), max(0, life)
  end
  return entries and value
end
