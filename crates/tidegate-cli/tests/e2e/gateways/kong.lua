-- The few calls of Kong's plugin kit that the plugin makes, on plain nginx.
local function set_headers(headers)
  for name, value in pairs(headers or {}) do
    ngx.header[name] = value
  end
end

local function variable(name)
  return function()
    return ngx.var[name]
  end
end

kong = {
  client = { get_forwarded_ip = variable("remote_addr") },
  log = { err = print },
  request = {
    get_headers = ngx.req.get_headers,
    get_host = variable("host"),
    get_method = ngx.req.get_method,
    get_path_with_query = variable("request_uri"),
  },
  response = {
    set_headers = set_headers,
    exit = function(status, body, headers)
      ngx.status = status
      set_headers(headers)
      ngx.print(body)
      return ngx.exit(status)
    end,
  },
}

local defaults = {}
for _, field in ipairs(require("tidegate.schema").fields[1].config.fields) do
  local name, definition = next(field)
  defaults[name] = definition.default
end
return defaults
