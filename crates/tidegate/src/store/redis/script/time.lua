#!lua
-- The start of each small script that needs Redis's time. The last of ARGV is the node's estimate of that,
-- in microseconds, which stands if a service refuses TIME in scripts.

local time = redis.pcall("TIME")
local now = time[1] and time[1] * 1000000 + time[2] or tonumber(ARGV[#ARGV])
