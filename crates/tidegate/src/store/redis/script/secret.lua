#!lua
-- Returns the secret in KEYS[1], or ARGV[1] if there is none yet, and keeps it for another 30 days.

local secret = redis.call("GET", KEYS[1]) or ARGV[1]
redis.call("SET", KEYS[1], secret, "EX", 30 * 86400)
return secret
