# Envoy on port 8000, in front of an app on 3000, asking `tidegate serve` on 8081 through its rate limit filter.
# That is one call for each request, and suits a policy of plain rates. It never says how a request ends.
#
#   envoy -c ratelimit.yaml
#
# When Tidegate is down or late, requests pass. Set `failure_mode_deny: true` to answer 500 instead.
static_resources:
  listeners:
    - address: {socket_address: {address: 0.0.0.0, port_value: 8000}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                # Without this, a client picks its own address with X-Forwarded-For.
                use_remote_address: true
                route_config:
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes:
                        - {match: {prefix: /}, route: {cluster: app}}
                      # One descriptor, with the attributes that the policy has at every other frontend.
                      # Add a line for each header that it reads. Without `skip_if_absent`, a request
                      # that lacks the header is not limited at all.
                      rate_limits:
                        - actions:
                            - remote_address: {}
                            - request_headers: {header_name: ":method", descriptor_key: method}
                            - request_headers: {header_name: ":authority", descriptor_key: host, skip_if_absent: true}
                            - request_headers: {header_name: ":path", descriptor_key: path, skip_if_absent: true}
                            - request_headers: {header_name: x-forwarded-for, descriptor_key: header.x-forwarded-for, skip_if_absent: true}
                            - request_headers: {header_name: authorization, descriptor_key: header.authorization, skip_if_absent: true}
                            - request_headers: {header_name: x-api-key, descriptor_key: header.x-api-key, skip_if_absent: true}
                http_filters:
                  # Of a repeated header Envoy would ask about the first, and the app might read the last.
                  # This leaves one line. Add an entry for each header that a limit is keyed on.
                  - name: envoy.filters.http.header_mutation
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                      mutations:
                        request_mutations:
                          - append: {header: {key: x-api-key, value: "%REQ(x-api-key)%"}, append_action: OVERWRITE_IF_EXISTS, keep_empty_value: true}
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: gateway
                      # Tidegate refuses what would have to wait longer, so keep this above any `max_wait`.
                      timeout: 0.25s
                      failure_mode_deny: false
                      rate_limited_as_resource_exhausted: true
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: {cluster_name: tidegate}
                          # initial_metadata: [{key: x-tidegate-token, value: TOKEN}]
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: app
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 3000}}}
    - name: tidegate
      # A call that overflows these counts as a failure, and so passes. The defaults are 1,024.
      circuit_breakers:
        thresholds: [{max_requests: 100000, max_pending_requests: 100000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: tidegate
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8081}}}
