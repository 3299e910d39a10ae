# The configuration of llm-d's endpoint picker, for llm-d-router 0.10 or later. A session stays on
# its pod, and a new session goes to the pod with the lowest coda_demand. A prefix scorer would
# match the shared system prompt, and so send all sessions of one agent to one pod.
apiVersion: v1
kind: ConfigMap
metadata:
  name: coda-endpoint-picker
data:
  config.yaml: |
    apiVersion: llm-d.ai/v1alpha1
    kind: EndpointPickerConfig
    plugins:
      - type: metrics-data-source
      - type: core-metrics-extractor
        parameters:
          engineConfigs:
            # This name must match the pods' llm-d.ai/engine-type label.
            - name: sglang-coda
              queuedRequestsSpec: sglang:num_queue_reqs
              runningRequestsSpec: sglang:num_running_reqs
              kvUsageSpec: sglang:token_usage
              customMetrics:
                - {attributeKey: coda.demand, metricSpec: coda_demand}
      - type: endpoint-attribute-scorer
        name: least-demand
        parameters:
          attributeKey: coda.demand
          algorithm: {type: linear_lower_is_better}
      - type: session-affinity-scorer
        parameters:
          strategy: session_id
          sessionIdConfig:
            # The default, five minutes, is less than a person's usual pause.
            evictionTtlSeconds: 3600
            sources:
              - header: x-claude-code-session-id
              - header: thread-id
              - header: x-session-id
      - type: max-score-picker
      - type: single-profile-handler
    dataLayer:
      sources:
        - pluginRef: metrics-data-source
          extractors:
            - pluginRef: core-metrics-extractor
    schedulingProfiles:
      - name: default
        plugins:
          - {pluginRef: session-affinity-scorer, weight: 3}
          - {pluginRef: least-demand, weight: 1}
          - pluginRef: max-score-picker
