-- Load for /v1/check, from a number of users. It spends their quota, so point it at a test server.
--
--   wrk -c64 -d30s --latency -s bench/scripts/check.lua http://127.0.0.1:8080/v1/check -- 10000
--
-- wrk waits for each answer, so a stall hides the calls that it holds up. For latency use check.js.
local users = 10000
local headers = {["Content-Type"] = "application/json", ["X-Tidegate-Token"] = os.getenv("TIDEGATE_TOKEN")}
local threads = 0

function setup(thread)
  threads = threads + 1
  thread:set("seed", threads)
end

function init(arguments)
  users = tonumber(arguments[1]) or users
  math.randomseed(seed)
end

function request()
  return wrk.format("POST", nil, headers, string.format('{"attributes": {"user": "user-%d"}}', math.random(users)))
end
