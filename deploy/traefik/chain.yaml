# Traefik in front of Tidegate's proxy on 8001, which is in front of an app on 3000. Use it in place of routes.yaml for
# limits that need to know how requests end, which Traefik cannot report in time.
#
#   tidegate serve policy.yaml --proxy 8001 --upstream http://127.0.0.1:3000
#
# The policy needs `trusted_proxies: 127.0.0.1`, or every client has Traefik's address. When Tidegate is down, requests get 502.
http:
  routers:
    app:
      rule: PathPrefix(`/`)
      service: tidegate
  services:
    tidegate:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:8001
