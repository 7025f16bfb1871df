# Envoy on port 8000, in front of an app on 3000, asking `tidegate serve` on 8081.
#
#   envoy -c envoy.yaml
#
# When Tidegate is down or late, requests pass. Set `failure_mode_allow: false` to answer 500 instead.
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
                http_filters:
                  # Only Tidegate may set these, even while it is down.
                  - name: envoy.filters.http.header_mutation
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                      mutations:
                        request_mutations:
                          - remove_on_match: {key_matcher: {safe_regex: {regex: "x[-_]tidegate[-_].*"}}}
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      failure_mode_allow: true
                      # A busy Envoy is slow to read its answers, and with a shorter timeout would let a flood through unchecked.
                      message_timeout: 1s
                      # Tidegate asks for this much time when a request has to wait.
                      max_message_timeout: 300s
                      # Asking for trailers keeps the stream open until the response ends. No body is sent.
                      processing_mode: {response_trailer_mode: SEND}
                      request_attributes: [source.address]
                      grpc_service:
                        envoy_grpc: {cluster_name: tidegate}
                        initial_metadata:
                          - {key: x-tidegate-attribute-domain, value: gateway}
                          # - {key: x-tidegate-token, value: TOKEN}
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
      # With several endpoints, this keeps checks away from one that is down, where they would fail and so pass.
      health_checks:
        - {grpc_health_check: {}, interval: 0.5s, no_traffic_interval: 1s, timeout: 1s, unhealthy_threshold: 1, healthy_threshold: 1}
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
