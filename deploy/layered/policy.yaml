# One policy for three layers: client → nginx (../nginx) → Envoy (../envoy) → the service.
#
# A request asks once at each layer, so each limit says which layer it belongs to, or it would be charged
# three times. Envoy sends the domain `gateway`, the service names its own, and forward-auth has none.
attributes:
  user: {from: header.x-api-key, table: {k-alice: alice, k-bob: bob}}
limits:
  # Coarse and cheap: it keeps a flood off the gateway. Many users may share an address.
  - name: edge
    except: {domain: "*"}
    key: ip
    rate: 600/min
    sync: local

  # What each customer has paid for, exactly, across the fleet.
  - name: per-user
    match: {domain: gateway}
    key: user
    on_missing: shared
    rate: 100/min

  # Only the service knows which of its methods are dear. It posts to /v1/check:
  #   {"attributes": {"domain": "orders", "rpc": "Export", "user": "alice"}}
  - name: exports
    match: {domain: orders, rpc: Export}
    key: user
    rate: 2/min
