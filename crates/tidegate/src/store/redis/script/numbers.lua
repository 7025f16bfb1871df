#!lua
-- The line above makes Redis refuse the whole call up front when it is out of memory or a replica,
-- and not part-way through its writes.
--
-- Lua's numbers are doubles. Every count and time here is a whole number below 2^53, so sums and
-- `%` are exact; only products need care.

local floor, min, max = math.floor, math.min, math.max
local pack, unpack_from, sub = struct.pack, struct.unpack, string.sub
local call, KEYS = redis.call, KEYS

local FORMAT = 1
local BUCKET, HITS, LOG_ENTRY, RESTORED = 98, 104, 108, 114 -- "b", "h", "l", "r"

-- The quotient and remainder of a * b / c, for a < 2^53 and b, c < 2^49. A quotient above 2^53 is
-- only approximate.
local function multiply_divide(a, b, c)
  local product = a * b
  if product < 2 ^ 53 then
    local remainder = product % c
    return (product - remainder) / c, remainder
  end
  -- Long multiplication by the octal digits of b keeps every step below 15 * c.
  local low = a % c
  local quotient, remainder = 0, 0
  for digit = 16, 0, -1 do
    local step = remainder * 8 + low * (floor(b / 8 ^ digit) % 8)
    remainder = step % c
    quotient = quotient * 8 + (step - remainder) / c
  end
  return (a - low) / c * b + quotient, remainder
end

-- `now` comes as the node's estimate of Redis's time, which stands if a service refuses TIME in scripts.
local now, is_virtual, deadline, spare_life, rule_count, rules_start = unpack_from(">I7BI7I7I2", ARGV[1])
if is_virtual == 0 then
  local time = redis.pcall("TIME")
  now = time[1] and time[1] * 1000000 + time[2] or now
end

-- In place of a life: the key's time to live already covers it. Setting one doubles a write's cost.
local AS_IT_IS = -1

-- Redis is slow at spelling out a number, and a call's keys share a few lifetimes.
local lifetimes = {}

-- The milliseconds to keep a key that means something for `life` more microseconds.
local function time_to_live(life)
  local seconds = floor(min(life + spare_life, 2 ^ 52) / 1000000) + 1
  local text = lifetimes[seconds]
  if not text then
    text = string.format("%d000", seconds)
    lifetimes[seconds] = text
  end
  return text
end

-- Each algorithm is a table of functions over a rule and a stored value, which is false for a key
-- that does not exist. They raise no error on a value they cannot read, and write nothing.
--
--   take(rule, value, cost, keep, lease) -> fits, value, life, charged, charged life, leased
--     `value` is as it should stand if nothing is charged, and has a life only if it changed.
--     `fits` is nil if the value cannot be read.
--   refund(rule, value, amount, receipt, turn) -> value, life

-- Whether `cost` fits in `room`, and how much to take. A negative `keep` is a ceiling: the cost is taken
-- whether it fits or not, until that much is in use.
local function admit(cost, keep, room, used)
  if keep < 0 then
    return true, max(0, min(cost, -keep - used))
  end
  return cost <= room - keep and room - keep >= 1, cost
end

-- How much a node may take beyond its request: less and less as the counter runs out.
local function lease_size(lease, available)
  return max(0, min(lease.wanted, available, max(lease.least, floor(available / lease.divisor))))
end
