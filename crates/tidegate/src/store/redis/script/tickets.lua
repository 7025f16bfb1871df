
-- What tickets need beyond plain commands. ARGV[1] says which.

local key, verb = KEYS[1], ARGV[1]

-- Replaces the value ARGV[2] with ARGV[3], for ARGV[4] milliseconds, unless it has changed.
if verb == "swap" then
  return redis.call("GET", key) == ARGV[2] and redis.call("SET", key, ARGV[3], "PX", ARGV[4]) and 1 or 0
end

-- Leaves the message ARGV[2] in a node's inbox. That of a node that has gone does not last.
if verb == "post" then
  redis.call("RPUSH", key, struct.pack(">I7", now) .. ARGV[2])
  redis.call("LTRIM", key, "-100000", "-1")
  return redis.call("PEXPIRE", key, "60000")
end

-- Takes messages from the inbox, each after its age in microseconds.
local messages = {}
for _, message in ipairs(redis.call("LPOP", key, "5000") or {}) do
  messages[#messages + 1] = math.max(0, now - struct.unpack(">I7", message))
  messages[#messages + 1] = string.sub(message, 8)
end
return messages
