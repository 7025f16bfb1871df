#!lua
-- Sets or removes some of the operators' controls, and drops those that have ended.
-- KEYS[1] is a hash of controls by id, each after the microsecond at which it ends. Its field "" holds a
-- mark that is new with every change.
-- ARGV is the time, the mark and a deadline by Redis's clock; then for each control its id, the control or ""
-- to remove it, and its end.

local key, now, clock = KEYS[1], tonumber(ARGV[1]), redis.call("TIME")
if clock[1] * 1000000 + clock[2] > tonumber(ARGV[3]) then
  return 0
end
for nth = 4, #ARGV, 3 do
  if ARGV[nth + 1] == "" then
    redis.call("HDEL", key, ARGV[nth])
  else
    redis.call("HSET", key, ARGV[nth], struct.pack(">I7", tonumber(ARGV[nth + 2])) .. ARGV[nth + 1])
  end
end

local fields, last = redis.call("HGETALL", key), now
for nth = 1, #fields, 2 do
  local ends = fields[nth] ~= "" and struct.unpack(">I7", fields[nth + 1])
  if ends and ends <= now then
    redis.call("HDEL", key, fields[nth])
  elseif ends then
    last = math.max(last, ends)
  end
end
redis.call("HSET", key, "", ARGV[2])
-- Its life is never shortened. A node that slept through a lifting would take the missing hash for a loss,
-- and put the control back.
local life = math.max(redis.call("PTTL", key), math.floor((last - now) / 1000) + 60000)
return redis.call("PEXPIRE", key, string.format("%d", life))
