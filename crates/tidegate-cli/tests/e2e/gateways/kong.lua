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

local GRPC_STATUSES = { [403] = 7, [429] = 8, [503] = 14 }

kong = {
  ctx = setmetatable({}, {
    __index = function()
      return ngx.ctx
    end,
  }),
  service = {
    request = { set_header = ngx.req.set_header, clear_header = ngx.req.clear_header },
    response = {
      get_header = function(name)
        return ngx.var["upstream_http_" .. name:gsub("-", "_")]
      end,
    },
  },
  client = { get_forwarded_ip = variable("remote_addr") },
  log = { err = print },
  request = {
    get_header = function(name)
      return ngx.req.get_headers()[name]
    end,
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
      if ngx.var.content_type == "application/grpc" and not ngx.header["content-type"] then
        ngx.header["grpc-status"] = GRPC_STATUSES[status]
      end
      ngx.print(body or "")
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
