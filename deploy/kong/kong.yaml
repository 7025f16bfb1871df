# Kong in front of an app on port 3000, asking `tidegate serve` on 8080.
#
# Copy the folder `tidegate` to `kong/plugins/` on Kong's Lua path, and set KONG_PLUGINS=bundled,tidegate.
#
# When Tidegate is down or late, requests pass. Set `fail_open: false` to answer 503 instead.
_format_version: "3.0"
services:
  - name: app
    url: http://127.0.0.1:3000
    routes:
      - {name: all, paths: [/]}
plugins:
  - name: tidegate
    config: {host: 127.0.0.1, port: 8080, timeout_ms: 10000, fail_open: true}
