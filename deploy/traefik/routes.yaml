# An app on port 3000, behind `tidegate serve` on 8080.
#
# When Tidegate is down, every request gets 500: ForwardAuth cannot fail open. Run it beside each Traefik,
# or as several replicas. Traefik passes the rate-limit headers to a client only on a refusal.
http:
  routers:
    app:
      rule: PathPrefix(`/`)
      middlewares: [tidegate]
      service: app
  middlewares:
    tidegate:
      forwardAuth:
        address: http://127.0.0.1:8080/v1/auth
        # With `true`, whoever the entry point trusts can pick the path and method that are limited.
        trustForwardHeader: false
        # These are the policy's `backend_headers`.
        authResponseHeadersRegex: ^X-Tidegate-
        maxResponseBodySize: 1048576
  services:
    app:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
