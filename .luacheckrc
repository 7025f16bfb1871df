-- Redis runs Lua 5.1, and gives a script these.
std = "lua51"
read_globals = { "redis", "struct", "KEYS", "ARGV" }
max_line_length = 110

-- The Kong plugin, and its test's stand-in for Kong.
local openresty = { std = "ngx_lua", globals = { "kong" } }
files["deploy/kong"] = openresty
files["crates/tidegate-cli/tests"] = openresty
files["bench/scripts"] = {std = "luajit", globals = {"setup", "init", "request"}, read_globals = {"wrk", "seed"}, max_line_length = 120}
