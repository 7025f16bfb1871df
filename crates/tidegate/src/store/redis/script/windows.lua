
-- Fixed and sliding windows. A value is a number of entries and their total, then each entry's stamp
-- and hits, oldest first. A fixed window has one, stamped with its end. A sliding window has one for
-- each slice, stamped with its latest hit.

local fixed, sliding = {}, {}
local HEAD, ENTRY = 11, 14

local function hits_head(value)
  if not value then
    return 0, 0
  end
  if #value >= HEAD then
    local format, kind, entries, total = unpack_from(">BBI2I7", value)
    if format == FORMAT and kind == HITS and #value == HEAD + entries * ENTRY then
      return entries, total
    end
  end
end

local function entry_at(value, nth)
  return unpack_from(">I7I7", value, HEAD + (nth - 1) * ENTRY + 1)
end

local function newest_entry(value, entries)
  if entries == 0 then
    return 0, 0
  end
  return entry_at(value, entries)
end

local function entries_between(value, first, last)
  return first > last and "" or sub(value, HEAD + (first - 1) * ENTRY + 1, HEAD + last * ENTRY)
end

local function hits_value(total, entries)
  return pack(">BBI2I7", FORMAT, HITS, #entries / ENTRY, total) .. entries
end

-- Takes up to `amount` hits out of one entry, and drops the entry if that empties it.
local function without_hits(value, entries, total, nth, amount)
  local stamp, hits = entry_at(value, nth)
  amount = min(amount, hits)
  local kept = amount < hits and pack(">I7I7", stamp, hits - amount) or ""
  kept = entries_between(value, 1, nth - 1) .. kept .. entries_between(value, nth + 1, entries)
  return hits_value(total - amount, kept)
end

function fixed.take(rule, value, cost, keep, lease)
  local entries, used = hits_head(value)
  if not entries then
    return
  end
  local ends = entries > 0 and entry_at(value, 1) or 0
  local life = AS_IT_IS
  if ends <= now then
    ends, used, life = rule.ends, 0, rule.ends - now
  end
  local room = rule.limit - used
  local fits
  fits, cost = admit(cost, keep, room, rule.limit - room)
  if not fits or cost == 0 then
    return fits, value
  end
  local leased = lease and lease_size(lease, room - keep - cost) or 0
  used = used + cost + leased
  return true, value, nil, pack(">BBI2I7I7I7", FORMAT, HITS, 1, used, ends, used), life, leased
end

function fixed.refund(_, value, amount, ends)
  local entries, total = hits_head(value)
  if entries == 1 and entry_at(value, 1) == ends and ends > now then
    return without_hits(value, entries, total, 1, amount), ends - now
  end
  return entries and value
end

-- The slice that holds `time`, and how far into it that is, in parts of 1 / period.
local function slice_of(rule, time)
  local within = time % rule.period
  local slice, progress = multiply_divide(within, rule.slices, rule.period)
  return (time - within) / rule.period * rule.slices + slice, progress
end

local function sliding_life(rule, newest)
  return newest - now + rule.period + rule.period / rule.slices
end

function sliding.take(rule, value, cost, keep)
  local entries, total = hits_head(value)
  if not entries then
    return
  end
  local newest, newest_hits = newest_entry(value, entries)
  local time = max(now, newest)
  local slice, progress = slice_of(rule, time)

  local first, fading = 1, 0
  for nth = 1, entries do
    local stamp, hits = entry_at(value, nth)
    local age = slice - slice_of(rule, stamp)
    if age > rule.slices then
      first, total = nth + 1, total - hits
    elseif age == rule.slices then
      fading = fading + hits
    else
      break
    end
  end
  local room = rule.limit - total + multiply_divide(fading, progress, rule.period)
  local fits
  fits, cost = admit(cost, keep, room, rule.limit - room)
  if not fits or cost == 0 then
    return fits, value
  end

  local last, hits = entries, cost
  if entries > 0 and slice_of(rule, newest) == slice then
    last, hits = entries - 1, newest_hits + cost
  end
  local kept = entries_between(value, first, last) .. pack(">I7I7", time, hits)
  return true, value, nil, hits_value(total + cost, kept), sliding_life(rule, time), 0
end

function sliding.refund(rule, value, amount, charged_at)
  local entries, total = hits_head(value)
  for nth = 1, entries or 0 do
    local stamp = entry_at(value, nth)
    if stamp >= charged_at then
      if slice_of(rule, stamp) ~= slice_of(rule, charged_at) then
        break
      end
      local life = sliding_life(rule, (entry_at(value, entries)))
      return without_hits(value, entries, total, nth, amount), max(0, life)
    end
  end
  return entries and value
end
