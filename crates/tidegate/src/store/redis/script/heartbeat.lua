
-- Marks a node as alive, and counts those that are.
-- KEYS[1] is a sorted set of node ids by the millisecond at which each lapses.
-- ARGV is the node's id, and for how many milliseconds it counts: 0 to leave.
-- Returns the count, and 1 if this node was not among them before.

now = math.floor(now / 1000)
redis.call("ZREMRANGEBYSCORE", KEYS[1], "-inf", now)
if ARGV[2] == "0" then
  redis.call("ZREM", KEYS[1], ARGV[1])
  return { 0, 0 }
end
local is_new = redis.call("ZADD", KEYS[1], now + ARGV[2], ARGV[1])
redis.call("PEXPIRE", KEYS[1], ARGV[2])
return { redis.call("ZCARD", KEYS[1]), is_new }
