# What the team that runs `shop` applies.
apiVersion: tidegate.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: quotas, namespace: shop}
spec:
  limits:
    - {name: anonymous, match: {domain: ingress}, except: {jwt.sub: "*"}, key: ip, rate: 20/min}
    - {name: per-user, match: {domain: ingress}, key: jwt.sub, rate: 60/min}
    # These two are asked by the sidecars, so they count calls from inside the mesh too.
    - {name: per-service, key: service, rate: 500/s}
    - {name: orders-per-user, match: {service: orders, method: POST}, key: jwt.sub, rate: 5/min}
