
-- Sets or removes some of the operators' controls. It returns the version before, or nil if it came too late.
-- KEYS[1] is a hash of controls by id, each after the microsecond at which it ends. Its field "" holds a
-- version that is new with every change.
-- ARGV is the node's time, the new version, a deadline by Redis's clock, and 1 to drop the controls that
-- have ended. Then for each control come its id, the control or "" to remove it, and its end.

local key, node_now = KEYS[1], tonumber(ARGV[1])
if now > tonumber(ARGV[3]) then
  return nil
end

local last = node_now
for nth = 5, #ARGV - 1, 3 do
  local ends = tonumber(ARGV[nth + 2])
  if ARGV[nth + 1] == "" then
    redis.call("HDEL", key, ARGV[nth])
  else
    redis.call("HSET", key, ARGV[nth], struct.pack(">I7", ends) .. ARGV[nth + 1])
    last = math.max(last, ends)
  end
end

local fields = ARGV[4] == "1" and redis.call("HGETALL", key) or {}
for nth = 1, #fields, 2 do
  if fields[nth] ~= "" and struct.unpack(">I7", fields[nth + 1]) <= node_now then
    redis.call("HDEL", key, fields[nth])
  end
end

local before = redis.call("HGET", key, "") or ""
redis.call("HSET", key, "", ARGV[2])
-- Its life is never shortened. A node that slept through a lifting would take the missing hash for a loss,
-- and put the control back.
local life = math.max(redis.call("PTTL", key), math.floor((last - node_now) / 1000) + 60000)
redis.call("PEXPIRE", key, string.format("%d", life))
return before
