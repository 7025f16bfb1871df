openapi: 3.1.0
info:
  title: Tidegate
  version: "1"
  description: >-
    `/v1/*` is on the decision port, and needs a token only if the server has one. `/api/*` is on the admin port,
    and always needs the admin token.
servers: [{url: "http://127.0.0.1:8080"}]
security: [{}, {token: []}]

paths:
  /v1/check:
    post:
      operationId: check
      summary: Decide a request, or an array of them, and charge what is allowed
      requestBody:
        required: true
        content:
          application/json:
            schema:
              oneOf:
                - $ref: "#/components/schemas/Request"
                - {type: array, maxItems: 10000, items: {$ref: "#/components/schemas/Request"}}
      responses:
        "200":
          description: Allowed; or for an array, every decision
          content:
            application/json:
              schema:
                oneOf:
                  - $ref: "#/components/schemas/Decision"
                  - {type: array, items: {$ref: "#/components/schemas/Decision"}}
        "403": &refused
          description: Refused
          headers:
            Retry-After: {description: "Seconds, if time will lift the refusal", schema: {type: integer}}
          content: {application/json: {schema: {$ref: "#/components/schemas/Decision"}}}
        "429": *refused
        "503": *refused
        default: &failed {$ref: "#/components/responses/Error"}
  /v1/finish:
    post:
      operationId: finish
      summary: Release a ticket's permits, and correct its charge
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [ticket]
              additionalProperties: false
              properties:
                ticket: {type: string}
                outcome: {enum: [success, error, ignore, unknown]}
                status: {type: integer, minimum: 100, maximum: 599}
                cost: &count {type: integer, minimum: 0}
      responses: &done
        "200":
          description: Done
          content: {application/json: {schema: {type: object, properties: {ok: {const: true}}}}}
        default: *failed
  /v1/renew:
    post:
      operationId: renew
      summary: Hold a ticket's permits for another `hold`
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [ticket], additionalProperties: false, properties: {ticket: {type: string}}}
      responses: *done
  /v1/signals:
    post:
      operationId: signals
      summary: Report the backend's own readings, for `adapt`. Each is good for ten seconds.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                latency_ms: {type: number, minimum: 0}
                errors: &share {type: number, minimum: 0, maximum: 1}
                queue: *count
                cpu: *share
                memory: *share
      responses: *done
  /v1/auth:
    get:
      operationId: forwardAuth
      summary: Decide the request that a gateway describes. Any method will do.
      parameters:
        - {in: header, name: X-Forwarded-Uri, required: true, schema: {type: string}}
        - {in: header, name: X-Forwarded-Method, schema: {type: string}}
        - {in: header, name: X-Forwarded-Host, schema: {type: string}}
        - {in: header, name: X-Forwarded-For, schema: {type: string}}
      responses:
        "200": {description: Allowed}
        default: {description: The response to send the client}
  /v1/start:
    get:
      operationId: start
      summary: As /v1/auth, for a gateway that reports how the request ends.
      parameters:
        - {in: header, name: X-Forwarded-Uri, required: true, schema: {type: string}}
        - {in: header, name: X-Forwarded-Method, schema: {type: string}}
        - {in: header, name: X-Forwarded-Host, schema: {type: string}}
        - {in: header, name: X-Forwarded-For, schema: {type: string}}
        - {in: header, name: X-Tidegate-Request, description: The gateway's id for the request, schema: {type: string}}
        - {in: header, name: X-Tidegate-Timeout, description: How long the gateway waits, schema: {type: string}}
      responses:
        "200":
          description: Allowed
          headers:
            X-Tidegate-Ticket: {description: The ticket to report or `none`, schema: {type: string}}
        default: {description: The response to send the client}

  /api/status:
    servers: &admin [{url: "http://127.0.0.1:8082"}]
    get:
      operationId: status
      summary: All that the dashboard shows. The figures are this node's.
      security: &signed [{token: []}]
      parameters:
        - {in: query, name: after, description: Leave out the history up to this second, schema: *count}
      responses:
        "200":
          description: The status
          content: {application/json: {schema: {$ref: "#/components/schemas/Status"}}}
        default: *failed
  /api/explain:
    servers: *admin
    post:
      operationId: explain
      summary: Say what would happen to a request now, and charge nothing
      security: *signed
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Request"}}}}
      responses:
        "200":
          description: Each limit's part
          content: {application/json: {schema: {$ref: "#/components/schemas/Explanation"}}}
        default: *failed
  /api/lookup:
    servers: *admin
    post:
      operationId: lookup
      summary: Where a key stands
      security: *signed
      requestBody: &order {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Order"}}}}
      responses: &outcome
        "200":
          description: The keys as they now stand, and the controls that were set or lifted
          content: {application/json: {schema: {$ref: "#/components/schemas/Outcome"}}}
        default: *failed
  /api/reset:
    servers: *admin
    post: {operationId: reset, summary: Forget what a key has used, security: *signed, requestBody: *order, responses: *outcome}
  /api/ban:
    servers: *admin
    post: {operationId: ban, summary: Refuse a key `for` a time, security: *signed, requestBody: *order, responses: *outcome}
  /api/unban:
    servers: *admin
    post: {operationId: unban, summary: End a key's ban, security: *signed, requestBody: *order, responses: *outcome}
  /api/override:
    servers: *admin
    post: {operationId: override, summary: Give a key the numbers in `to` `for` a time, security: *signed, requestBody: *order, responses: *outcome}
  /api/shadow:
    servers: *admin
    post: {operationId: shadow, summary: Put a `limit` in shadow `for` a time, security: *signed, requestBody: *order, responses: *outcome}
  /api/lift:
    servers: *admin
    post: {operationId: lift, summary: "End a control by its `id`, a key's controls, or a limit's shadow", security: *signed, requestBody: *order, responses: *outcome}

components:
  securitySchemes:
    token: {type: http, scheme: bearer}
  responses:
    Error:
      description: The call failed
      content:
        application/json:
          schema: {type: object, required: [error, message], properties: {error: &text {type: string}, message: *text}}
  schemas:
    Attributes:
      type: object
      maxProperties: 256
      additionalProperties: {type: [string, number, boolean, "null"]}
    Request:
      type: object
      additionalProperties: false
      properties:
        attributes: {$ref: "#/components/schemas/Attributes"}
        cost: {type: integer, minimum: 0, default: 1}
        settle: {type: boolean, description: Ask for a ticket to give the real cost with}
        peek: {type: boolean, description: "Gives the decision that the request would get. Nothing is charged, held or logged."}
    Decision:
      type: object
      required: [allowed, status, limit, remaining, retry_after_ms, reset_ms, delay_ms, limits]
      properties:
        allowed: &flag {type: boolean}
        status: {enum: [200, 403, 429, 503]}
        limit: &maybe_text {type: [string, "null"]}
        remaining: &maybe_count {type: [integer, "null"], minimum: 0}
        retry_after_ms: *maybe_count
        reset_ms: *maybe_count
        delay_ms: {type: integer, minimum: 0, description: The caller must wait this long first}
        would_queue: {type: boolean, description: Set on a peek at a request that would wait for a permit}
        ticket: *text
        limits:
          type: array
          items:
            type: object
            required: [name, allowed, capacity, remaining, retry_after_ms, reset_ms]
            properties: {name: *text, allowed: *flag, capacity: *count, remaining: *count, retry_after_ms: *maybe_count, reset_ms: *count}
    Order:
      type: object
      additionalProperties: false
      description: A key is named by `attributes`, or by `limit` and `key_id`. Without `limit`, every limit whose key they give is meant.
      properties:
        limit: *text
        attributes: {$ref: "#/components/schemas/Attributes"}
        key_id: *text
        id: *text
        for: {type: string, examples: [15m]}
        to: {$ref: "#/components/schemas/Numbers"}
        reason: *text
    Numbers:
      type: object
      additionalProperties: false
      properties:
        rate: {type: string, examples: [100/min]}
        burst: &amount {type: [integer, string]}
        queue: *amount
        concurrency: *amount
        unlimited: *flag
    Key:
      type: object
      required: [limit, key, key_id]
      properties:
        limit: *text
        key: {type: string, description: With any credential cut short. Empty for a shared counter.}
        key_id: *text
        allowance: *text
        capacity: *maybe_count
        remaining: *maybe_count
        reset_ms: *count
        banned_ms: *maybe_count
        count: {type: integer, description: "In a list of hot keys, about how many in the last minute"}
    Control:
      type: object
      required: [id, limit, key, key_id, effect, until]
      properties:
        id: *text
        limit: *text
        key: *text
        key_id: *text
        effect:
          type: object
          required: [kind]
          properties: {kind: {enum: [ban, override, shadow]}, to: {$ref: "#/components/schemas/Numbers"}}
        until: &time {type: string, format: date-time}
    Outcome:
      type: object
      required: [keys, controls]
      properties:
        keys: &keys {type: array, items: {$ref: "#/components/schemas/Key"}}
        controls: &controls {type: array, items: {$ref: "#/components/schemas/Control"}}
    Explanation:
      type: object
      required: [allowed, settled, attributes, ignored, limits]
      properties:
        allowed: *flag
        would_queue: *flag
        settled: *maybe_text
        attributes: {type: object, additionalProperties: &texts {type: array, items: *text}}
        ignored: *texts
        limits:
          type: array
          items:
            type: object
            required: [name, applies, refuses, reason, key]
            properties:
              name: *text
              applies: *flag
              refuses: *flag
              reason: *text
              key: {oneOf: [{$ref: "#/components/schemas/Key"}, {type: "null"}]}
    Status:
      type: object
      required: [version, policy, memory, redis, limits, controls, refusals, audit, history]
      properties:
        version: *text
        policy:
          type: object
          properties: {file: *text, version: *text, description: *maybe_text, reload_error: *maybe_text, failed_reloads: *count}
        memory: {type: object, properties: {keys: *count, bytes: *count, evictions: *count}}
        failed_saves: *count
        fresh_starts:
          description: The latest limits whose usage an edit of the policy made start fresh.
          type: array
          items: {type: object, required: [time, limit, reason], properties: {time: *text, limit: *text, reason: *text}}
        redis:
          type: [object, "null"]
          properties: {trouble: *maybe_text, nodes: *count, errors: *count, p99_ms: &maybe_number {type: [number, "null"]}, local_share: *share}
        has_backend: *flag
        limits:
          type: array
          items:
            type: object
            required: [name, allowed, refused, heaviest, most_refused]
            properties:
              name: *text
              summary: *maybe_text
              shadow: *flag
              has_matched: *flag
              allowed: *count
              refused: *count
              missing_key: *count
              unheard: *count
              rate: *maybe_number
              concurrency: *maybe_count
              in_flight: *maybe_count
              waiting: *maybe_count
              open_breakers: *maybe_count
              heaviest: *keys
              most_refused: *keys
        controls: *controls
        refusals:
          type: array
          items:
            type: object
            properties: {time: *time, limit: *maybe_text, key: *maybe_text, key_id: *maybe_text, method: *maybe_text, path: *maybe_text, ip: *maybe_text, status: *count, shadow: *flag}
        audit: {type: array, items: {type: object, properties: {time: *time, audit: *text, from: *text, limit: *text, key: *text, reason: *maybe_text}}}
        history: {type: array, description: "One point a second, for the dashboard. Its shape may change.", items: {type: object}}
