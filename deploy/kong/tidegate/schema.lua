return {
  name = "tidegate",
  fields = {
    {
      config = {
        type = "record",
        fields = {
          { host = { type = "string", required = true, default = "127.0.0.1" } },
          { port = { type = "integer", required = true, default = 8080, between = { 1, 65535 } } },
          { token = { type = "string", referenceable = true } },
          -- Keep it above any `max_wait`.
          { timeout_ms = { type = "integer", required = true, default = 1000, gt = 0 } },
          { fail_open = { type = "boolean", required = true, default = true } },
        },
      },
    },
  },
}
