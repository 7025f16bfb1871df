# Written by `tidegate schema --crd`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ratelimitpolicies.tidegate.dev
spec:
  group: tidegate.dev
  names:
    kind: RateLimitPolicy
    plural: ratelimitpolicies
    shortNames:
    - rlp
    singular: ratelimitpolicy
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Accepted")].status
      name: Accepted
      type: string
    - jsonPath: .status.limits
      name: Limits
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Accepted")].message
      name: Message
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Rate limits for the traffic that this namespace owns.
        properties:
          spec:
            description: "A Tidegate policy: which requests are limited, by what, and to how much."
            nullable: false
            properties:
              allow:
                description: Requests that skip every limit.
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              attributes:
                additionalProperties:
                  nullable: true
                  properties:
                    default:
                      description: The value when there is none, or it is not in the table.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    from:
                      description: An attribute, or a list of which the first present is used.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    table:
                      description: "Maps the value: inline, or the path of a two-column CSV file."
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - from
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                description: Attributes of your own, derived from others.
                nullable: true
                type: object
              backend_headers:
                description: "Attributes that the backend is told, in headers that no client can forge: `account` goes in `X-Tidegate-Account`."
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              deny:
                description: Requests that are refused with 403. Beats `allow`.
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              limits:
                description: >-
                  Every limit that matches applies. A request is charged to all of them or to
                  none.
                items:
                  description: A value and its place in the document.
                  nullable: true
                  properties:
                    adapt:
                      description: Lowers the rate while the backend is under pressure.
                      nullable: true
                      properties:
                        cpu:
                          description: Lower it while more than this share of the CPU is in use.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        errors:
                          description: Lower it while more than this share of requests fail.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        floor:
                          description: The lowest that the rate goes.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        latency:
                          description: Lower it while the 95th percentile is over this.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        memory:
                          description: Lower it while more than this share of memory is in use.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        queue:
                          description: Lower it while more than this many are in flight or waiting.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - floor
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    algorithm:
                      description: "Default: `token_bucket`, or `fixed_window` for a day or more with no bucket setting."
                      enum:
                      - token_bucket
                      - leaky_bucket
                      - fixed_window
                      - sliding_log
                      - sliding_window
                      nullable: true
                      type: string
                    ban:
                      description: Refuses a key for a while once it has been refused often enough.
                      nullable: true
                      properties:
                        after:
                          description: This many refusals bring a ban.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        for:
                          description: How long the ban lasts.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        within:
                          description: If they come within this long.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - after
                      - within
                      - for
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    breaker:
                      description: Refuses requests while the backend keeps failing.
                      nullable: true
                      properties:
                        errors:
                          description: "It opens when this share of calls fail or are slow. Default: `50%`."
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        min_calls:
                          description: "It does not open on fewer calls. Default: 20."
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        open_for:
                          description: "How long it refuses before it lets a probe through. Default: `5s`."
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        slow:
                          description: A call that takes longer counts as failed.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        window:
                          description: "How far back calls count. Default: `10s`."
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    burst:
                      description: "What a token bucket holds. Default: the rate's count."
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    charge_refused:
                      description: >-
                        Charges refused requests too, even into debt. For costs reported after the work
                        is done.
                      nullable: true
                      type: boolean
                    concurrency:
                      description: >-
                        At most this many requests at once; or `auto` or `{min, max}` to find the
                        backend's capacity.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    cost:
                      description: "A number, or the attribute that holds one. Default: the request's cost."
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    count:
                      description: "`errors`, or `{status: [401]}`: the charge is given back if the request ends any other way."
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    except:
                      description: Which of those it leaves alone.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    fair_by:
                      description: >-
                        An attribute, or a list, that names the tenant. When the limit runs short,
                        tenants share it by their weights.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    fallback:
                      description: What a refused client gets instead of the usual answer.
                      nullable: true
                      properties:
                        body:
                          description: The response body. Sent as JSON if it is JSON, otherwise as plain text.
                          nullable: true
                          type: string
                        headers:
                          additionalProperties:
                            description: A value and its place in the document.
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          description: Extra response headers.
                          nullable: true
                          type: object
                        status:
                          description: >-
                            The HTTP status. Gateways read 2xx as "allow", so they get the usual refusal
                            instead.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    formerly:
                      description: >-
                        The name that it had, or `{name, algorithm}`, so that what keys have used
                        outlives that edit.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    headroom:
                      description: "With `sync: local`, how much more than an equal share each node admits, such as `10%`."
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    hold:
                      description: "How long a permit lasts unless it is renewed. Default: `60s`."
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    key:
                      description: "An attribute, or a list: one counter for each combination. Default: one shared counter."
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    match:
                      description: "Which requests it applies to: a matcher, or a list of which any may hold. Default: all."
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    max_wait:
                      description: >-
                        How long a request may wait for a bucket or a permit instead of being refused,
                        such as `2s`.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    name:
                      description: Unique. Counters belong to the name and the key.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    on_missing:
                      description: "What happens when a key attribute is absent. Default: `address`."
                      enum:
                      - address
                      - skip
                      - shared
                      - deny
                      nullable: true
                      type: string
                    on_store_error:
                      description: "What happens while Redis cannot be reached. Default: `local`."
                      enum:
                      - local
                      - allow
                      - deny
                      nullable: true
                      type: string
                    overrides:
                      description: Other numbers for some requests. The first that matches is used.
                      items:
                        description: A value and its place in the document.
                        nullable: true
                        properties:
                          burst:
                            description: Replaces the burst. A new `rate` without it gets its default burst.
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          concurrency:
                            description: Replaces the number of requests at once.
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          match:
                            description: Which requests get these numbers.
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          queue:
                            description: Replaces how much cost may wait for a bucket.
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          rate:
                            description: Replaces the rate. A window keeps its period.
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          unlimited:
                            description: These requests skip the limit.
                            nullable: true
                            type: boolean
                          weight:
                            description: "With `fair_by`, how large a share these requests' tenants get beside others. Default: 1."
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                        required:
                        - match
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                      type: array
                    queue:
                      description: How much cost may wait for a bucket or a permit instead of being refused.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    quota_mode:
                      description: >-
                        Of the limits with this set, a request needs room in only one. Those with room
                        are charged.
                      nullable: true
                      type: boolean
                    rate:
                      description: "So many per period: `100/s`, `10/5min`, `10k/month`. `0/s` refuses everything, and `unlimited` nothing."
                      nullable: true
                      type: string
                    replaces:
                      description: The limits that do not apply to a request when this one does.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    reserve:
                      description: Keeps the last of the capacity for some requests.
                      nullable: true
                      properties:
                        match:
                          description: The requests that it is kept for.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        share:
                          description: How much is kept, such as `20%`.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - match
                      - share
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    settle_from:
                      description: The response header that holds the real cost, such as `header.x-tokens-used`.
                      nullable: true
                      type: string
                    shadow:
                      description: Count and report, but never refuse or delay.
                      nullable: true
                      type: boolean
                    shards:
                      description: Splits each counter over this many Redis Cluster slots.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    slices:
                      description: "How many parts a sliding window has. Default: 10."
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    sync:
                      description: "How a fleet on Redis shares the limit. Default: `exact`."
                      enum:
                      - exact
                      - lease
                      - local
                      nullable: true
                      type: string
                    timezone:
                      description: >-
                        Whose days, weeks, months and years a fixed window follows, such as
                        `Europe/Paris`.
                      nullable: true
                      type: string
                    warm_up:
                      description: Rises from a third of the rate to all of it over this long after start.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                nullable: true
                type: array
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            properties:
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  type: object
                type: array
              generationInForce:
                description: The last good version.
                type: integer
              limits:
                description: How many of its limits are in force.
                type: integer
              observedGeneration:
                type: integer
              specInForce:
                description: That version, for servers that start while a later one is bad.
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
