#!lua
-- Sets or removes one of the operators' controls, and drops those that have ended.
-- KEYS[1] is a hash of controls by id, each after the microsecond at which it ends. Its field "" holds a
-- mark that is new with every change.
-- ARGV is the id, the control or "" to remove it, its end, the time, and the mark.

local key, now = KEYS[1], tonumber(ARGV[4])
if ARGV[2] == "" then
  redis.call("HDEL", key, ARGV[1])
else
  redis.call("HSET", key, ARGV[1], struct.pack(">I7", tonumber(ARGV[3])) .. ARGV[2])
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
redis.call("HSET", key, "", ARGV[5])
return redis.call("PEXPIRE", key, string.format("%d", math.floor((last - now) / 1000) + 60000))
