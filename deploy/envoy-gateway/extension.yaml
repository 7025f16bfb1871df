# Has Envoy Gateway ask Tidegate about every request. Apply it in the namespace of the Gateway, which here is named `public`
# and has the chart's Service beside it.
#
# When Tidegate is down or late, requests pass. Set `failOpen: false` to answer 500 instead.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata: {name: tidegate}
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: Gateway, name: public}
  extProc:
    - backendRefs: [{name: tidegate, port: 8081}]
      # Each running request has a stream, and one that overflows these passes unchecked. The defaults are 1,024.
      backendSettings:
        circuitBreaker: {maxParallelRequests: 100000, maxPendingRequests: 100000}
      failOpen: true
      # A request that waits longer passes early, so keep this above any `max_wait`.
      messageTimeout: 10s
      processingMode:
        request: {}
        # Only this shows Tidegate where a response ends. Leave `body` out if the policy has no `concurrency`.
        response: {body: Streamed}
