# Has the sidecars of one service ask Tidegate about the requests that come in. Copy it for each service, with that
# service's labels and name. The domain `shop` makes these requests the namespace's, whatever their host.
#
# When Tidegate is down or late, requests pass. Set `failure_mode_deny: true` to answer 500 instead.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata: {name: tidegate-orders, namespace: shop}
spec:
  workloadSelector:
    labels: {app: orders}
  configPatches:
    - applyTo: HTTP_FILTER
      match:
        context: SIDECAR_INBOUND
        listener:
          filterChain:
            filter: {name: envoy.filters.network.http_connection_manager, subFilter: {name: envoy.filters.http.router}}
      patch:
        operation: INSERT_BEFORE
        value:
          name: envoy.filters.http.ratelimit
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
            domain: shop
            timeout: 0.25s
            failure_mode_deny: false
            rate_limited_as_resource_exhausted: true
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc:
                  cluster_name: outbound|8081||tidegate.tidegate.svc.cluster.local
                  authority: tidegate.tidegate.svc.cluster.local
    - applyTo: VIRTUAL_HOST
      match: {context: SIDECAR_INBOUND}
      patch:
        operation: MERGE
        value:
          rate_limits:
            - actions:
                - generic_key: {descriptor_key: service, descriptor_value: orders}
                - request_headers: {header_name: ":method", descriptor_key: method}
                # Without `skip_if_absent`, a request that lacks the header is not limited at all.
                - request_headers: {header_name: ":path", descriptor_key: path, skip_if_absent: true}
                - request_headers: {header_name: authorization, descriptor_key: header.authorization, skip_if_absent: true}
