# The configuration of llm-d's endpoint picker. A session goes where its prefix is, and otherwise
# to the pod with the least demand.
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
            # The pods' llm-d.ai/engine-type.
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
      - type: approx-prefix-cache-producer
      - type: prefix-cache-scorer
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
          - {pluginRef: prefix-cache-scorer, weight: 3}
          - {pluginRef: least-demand, weight: 1}
          - pluginRef: max-score-picker
