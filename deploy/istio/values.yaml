# helm install tidegate deploy/helm/tidegate -n tidegate --create-namespace -f deploy/istio/values.yaml
watch: {allNamespaces: true}

policy:
  # Tidegate checks each token itself, so a client cannot pick its `jwt.sub`.
  jwt: {jwks: "https://login.example.com/.well-known/jwks.json", issuer: "https://login.example.com"}
  namespaces:
    shop: {hosts: shop.example.com, domains: shop}
  limits:
    - {name: edge, match: {domain: ingress}, key: ip, rate: 100/s}

# An EnvoyFilter cannot read a Secret, so the network is the guard. Every pod that is let in can spend any quota.
auth: {trustNetwork: true}
networkPolicy:
  from:
    - namespaceSelector:
        matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: [istio-system, shop]}]
