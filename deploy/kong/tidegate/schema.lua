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
          -- Tidegate refuses what would wait longer. If no limit has a queue, 1000 is enough.
          { timeout_ms = { type = "integer", required = true, default = 10000, gt = 0 } },
          { fail_open = { type = "boolean", required = true, default = true } },
        },
      },
    },
  },
}
