-- Asks Tidegate about each request, and tells it how the request ended.

-- After Kong's authentication, so that a policy can key on the X-Consumer-* headers it sets.
local Tidegate = { PRIORITY = 910, VERSION = "0.1.0" }

-- Tidegate reads 100, and ours are among them.
local MAX_HEADERS = 90
local CONNECT_TIMEOUT_MS = 250

-- These describe a connection or a body, or are not the client's to set.
local NOT_PASSED_ON = {
  connection = true,
  ["content-length"] = true,
  date = true,
  expect = true,
  host = true,
  ["transfer-encoding"] = true,
  upgrade = true,
  ["x-forwarded-for"] = true,
  ["x-forwarded-host"] = true,
  ["x-forwarded-method"] = true,
  ["x-forwarded-uri"] = true,
}

-- Only Tidegate and this plugin may set such a header.
local function is_ours(name)
  return name:find("^x[-_]tidegate[-_]") ~= nil
end

-- Nil if the client sent too many headers.
local function question(config)
  local lines = {
    "GET /v1/start HTTP/1.1",
    "host: tidegate",
    "x-forwarded-method: " .. kong.request.get_method(),
    "x-forwarded-host: " .. kong.request.get_host(),
    "x-forwarded-uri: " .. kong.request.get_path_with_query(),
    "x-forwarded-for: " .. kong.client.get_forwarded_ip(),
    "x-tidegate-request: " .. ngx.var.request_id,
    "x-tidegate-timeout: " .. config.timeout_ms .. "ms",
  }
  if type(config.token) == "string" then
    lines[#lines + 1] = "x-tidegate-token: " .. config.token
  end
  local headers, truncated = kong.request.get_headers(MAX_HEADERS)
  if truncated then
    return nil
  end
  for name, values in pairs(headers) do
    if is_ours(name) then
      kong.service.request.clear_header(name)
    elseif not NOT_PASSED_ON[name] then
      for _, value in ipairs(type(values) == "table" and values or { values }) do
        lines[#lines + 1] = name .. ": " .. value
      end
    end
  end
  return table.concat(lines, "\r\n") .. "\r\n\r\n"
end

-- Tidegate's answers always state their length. Raises an error if there is none.
local function ask(config, text)
  local socket = ngx.socket.tcp()
  socket:settimeouts(CONNECT_TIMEOUT_MS, config.timeout_ms, config.timeout_ms)
  assert(socket:connect(config.host, config.port))
  assert(socket:send(text))
  local head = assert(socket:receiveuntil("\r\n\r\n")())
  local status = assert(tonumber(head:match("^HTTP/1%.1 (%d+)")), "the answer is not HTTP")
  local headers, length, closes = {}, 0, false
  for name, value in head:gmatch("\r\n([^:]+): ([^\r]*)") do
    length = name == "content-length" and tonumber(value) or length
    closes = closes or name == "connection"
    headers[name] = not NOT_PASSED_ON[name] and value or nil
  end
  local body = length > 0 and assert(socket:receive(length)) or ""
  if closes then
    socket:close()
  else
    socket:setkeepalive(60000, 64)
  end
  return status, headers, body
end

local function pass(headers)
  local state = kong.ctx.plugin
  state.ticket, state.cost_headers = headers["x-tidegate-ticket"], headers["x-tidegate-settle"]
  state.must_report = state.ticket ~= "none"
  headers["x-tidegate-ticket"], headers["x-tidegate-settle"] = nil, nil
  for name, value in pairs(headers) do
    if is_ours(name) then
      kong.service.request.set_header(name, value)
      headers[name] = nil
    end
  end
  kong.response.set_headers(headers)
end

local function refuse(status, headers, body)
  kong.ctx.plugin.must_report = false
  -- Kong turns the status into a gRPC error, unless the response has a content type of its own.
  if (kong.request.get_header("content-type") or ""):find("^application/grpc") then
    headers["content-type"], body = nil, nil
  end
  return kong.response.exit(status, body, headers)
end

function Tidegate.access(_, config)
  local text = question(config)
  if not text then
    return kong.response.exit(431)
  end
  -- If no answer comes, Tidegate may still have given the request a ticket.
  kong.ctx.plugin.must_report = true
  local answered, status, headers, body = pcall(ask, config, text)
  if not answered then
    kong.log.err("no answer from Tidegate: ", status)
    if not config.fail_open then
      return kong.response.exit(503)
    end
  elseif status == 200 then
    pass(headers)
  else
    return refuse(status, headers, body)
  end
end

local function send_report(_, config, line)
  local socket = ngx.socket.udp()
  local is_sent, cause = socket:setpeername(config.host, config.port)
  if is_sent then
    is_sent, cause = socket:send(line)
    socket:close()
  end
  if not is_sent then
    kong.log.err("cannot report to Tidegate: ", cause)
  end
end

function Tidegate.log(_, config)
  local state = kong.ctx.plugin
  if not state.must_report then
    return
  end
  local words = {
    "ticket=" .. (state.ticket or "-"),
    "request=" .. ngx.var.request_id,
    "status=" .. ngx.var.status,
    "first_byte=" .. (ngx.var.upstream_header_time or "-"),
  }
  for name in (state.cost_headers or ""):gmatch("%S+") do
    words[#words + 1] = "header." .. name .. "=" .. (kong.service.response.get_header(name) or "-")
  end
  -- The log phase may not use sockets.
  ngx.timer.at(0, send_report, config, table.concat(words, " "))
end

return Tidegate
