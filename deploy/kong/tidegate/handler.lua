-- Asks Tidegate's forward-auth about each request.

-- After Kong's authentication, so that a policy can key on the X-Consumer-* headers it sets.
local Tidegate = { PRIORITY = 910, VERSION = "0.1.0" }

-- Tidegate reads 100, and ours are among them.
local MOST_HEADERS = 90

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
  ["x-tidegate-token"] = true,
}

-- Nil if the client sent too many headers.
local function question(config)
  local lines = {
    "GET /v1/auth HTTP/1.1",
    "host: tidegate",
    "x-forwarded-method: " .. kong.request.get_method(),
    "x-forwarded-host: " .. kong.request.get_host(),
    "x-forwarded-uri: " .. kong.request.get_path_with_query(),
    "x-forwarded-for: " .. kong.client.get_forwarded_ip(),
  }
  if type(config.token) == "string" then
    lines[#lines + 1] = "x-tidegate-token: " .. config.token
  end
  local headers, truncated = kong.request.get_headers(MOST_HEADERS)
  if truncated then
    return nil
  end
  for name, values in pairs(headers) do
    if not NOT_PASSED_ON[name] then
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
  socket:settimeout(config.timeout_ms)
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

function Tidegate.access(_, config)
  local text = question(config)
  if not text then
    return kong.response.exit(431, "")
  end
  local answered, status, headers, body = pcall(ask, config, text)
  if not answered then
    kong.log.err("no answer from Tidegate: ", status)
    if not config.fail_open then
      return kong.response.exit(503, "")
    end
  elseif status == 200 then
    kong.response.set_headers(headers)
  else
    return kong.response.exit(status, body, headers)
  end
end

return Tidegate
