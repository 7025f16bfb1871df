# Has the sidecars of one service ask Tidegate about the requests that come in. Copy it for each service, with that
# service's labels and name. The domain `shop` makes these requests the namespace's, whatever their host.
#
# When Tidegate is down or late, requests pass. Set `failure_mode_allow: false` to answer 500 instead.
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
          name: envoy.filters.http.ext_proc
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
            failure_mode_allow: true
            message_timeout: 1s
            max_message_timeout: 300s
            processing_mode: {response_trailer_mode: SEND}
            request_attributes: [source.address]
            grpc_service:
              envoy_grpc:
                cluster_name: outbound|8081||tidegate.tidegate.svc.cluster.local
                authority: tidegate.tidegate.svc.cluster.local
              initial_metadata:
                - {key: x-tidegate-attribute-domain, value: shop}
                - {key: x-tidegate-attribute-service, value: orders}
