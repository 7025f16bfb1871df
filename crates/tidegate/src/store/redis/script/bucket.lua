
-- Buckets. A value is the time it was written, what was missing then (whole tokens, and parts of
-- 1 / micros), and the rate and burst it was written under.

local bucket = {}
local BUCKET_VALUE = ">BBI7I7I7I7I7I7"

local function less(whole, parts, other_whole, other_parts, per_token)
  whole, parts = whole - other_whole, parts - other_parts
  if parts < 0 then
    whole, parts = whole - 1, parts + per_token
  end
  if whole < 0 then
    return 0, 0
  end
  return whole, parts
end

-- Restates what is missing under a new rule. Parts round against the caller.
local function convert(rule, whole, parts, old_micros)
  local converted, inexact = multiply_divide(parts, rule.micros, old_micros)
  converted = converted + (inexact > 0 and 1 or 0)
  if converted == rule.micros then
    return whole + 1, 0
  end
  return whole, converted
end

-- What is missing now, the time to write with it, and when the stored bucket will be full: nil if
-- there is none, and false if it had to be converted. A bucket that has used more than a slower rule
-- holds is not converted, and then the fifth result is its own rule.
local function bucket_now(rule, value)
  if not value then
    return 0, 0, now
  end
  if #value ~= 44 then
    return
  end
  local format, kind, at, whole, parts, tokens, micros, burst = unpack_from(BUCKET_VALUE, value)
  if format ~= FORMAT or kind ~= BUCKET or micros == 0 then
    return
  end
  local missing = whole * micros + parts
  local full_at = at + missing / tokens
  if now > at then
    if missing < 2 ^ 53 then
      -- A refill too large to be exact is more than is missing.
      missing = missing - (now - at) * tokens
      missing = missing > 0 and missing or 0
      parts = missing % micros
      whole = (missing - parts) / micros
    else
      local refill, refill_parts = multiply_divide(now - at, tokens, micros)
      whole, parts = less(whole, parts, refill, refill_parts, micros)
    end
    at = now
  end
  if tokens == rule.tokens and micros == rule.micros and burst == rule.burst then
    return whole, parts, at, full_at
  end
  local new_whole, new_parts = convert(rule, whole, parts, micros)
  local is_over = new_whole > rule.ceiling or new_whole == rule.ceiling and new_parts > rule.ceiling_parts
  if is_over and tokens / micros > rule.tokens / rule.micros then
    return whole, parts, at, full_at, { tokens = tokens, micros = micros, burst = burst, step = rule.step }
  end
  return new_whole, new_parts, at, false
end

-- A bucket is kept to the end of the step of time in which it will be full, so that most charges find
-- its time to live long enough already.
local function bucket_value(rule, was_full_at, at, whole, parts)
  local tokens, micros, step = rule.tokens, rule.micros, rule.step
  local full_at = at + (whole * micros + parts) / tokens
  local step_start = full_at - full_at % step
  local life = was_full_at and was_full_at >= step_start and AS_IT_IS or step_start + step - now
  return pack(BUCKET_VALUE, FORMAT, BUCKET, at, whole, parts, tokens, micros, rule.burst), life
end

function bucket.take(rule, value, cost, keep, lease)
  local whole, parts, at, full_at, own_rule = bucket_now(rule, value)
  if not whole then
    return
  end
  local life
  if full_at == false then
    value, life = bucket_value(rule, nil, at, whole, parts)
  end
  local room = rule.ceiling - whole - (parts > rule.ceiling_parts and 1 or 0)
  if own_rule then
    rule, room, full_at = own_rule, 0, nil
  end
  local fits
  fits, cost = admit(cost, keep, room, parts > 0 and whole + 1 or whole)
  if not fits or cost == 0 then
    return fits, value, life
  end
  local leased = lease and lease_size(lease, room - keep - cost) or 0
  local charged, charged_life = bucket_value(rule, full_at, at, whole + cost + leased, parts)
  return true, value, life, charged, charged_life, leased
end

-- A refund may come from before a reload, so it is made under the stored rule and converts nothing. With a
-- `turn`, nothing is given back if the bucket is still in debt then, as a later turn has been booked.
function bucket.refund(rule, value, amount, charged_at, turn)
  if not value then
    return false
  end
  if #value == 44 then
    local _, _, _, _, _, tokens, micros, burst = unpack_from(BUCKET_VALUE, value)
    if tokens ~= rule.tokens or micros ~= rule.micros or burst ~= rule.burst then
      rule = { tokens = tokens, micros = micros, burst = burst, step = rule.step }
    end
  end
  local whole, parts, at = bucket_now(rule, value)
  if not whole then
    return
  end
  if turn then
    local by_then, by_then_parts = multiply_divide(max(0, turn - at), rule.tokens, rule.micros)
    local missing, missing_parts = less(whole, parts, by_then, by_then_parts, rule.micros)
    if missing > rule.burst or missing == rule.burst and missing_parts > 0 then
      amount = 0
    end
  end
  local refill, refill_parts = multiply_divide(max(0, at - charged_at), rule.tokens, rule.micros)
  local owed, owed_parts = less(amount, 0, refill, refill_parts, rule.micros)
  return bucket_value(rule, nil, at, less(whole, parts, owed, owed_parts, rule.micros))
end
