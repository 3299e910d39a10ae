# Helm values for prometheus-adapter. The rule averages each pod's coda_demand over its workers and
# over the last five minutes.
rules:
  custom:
    - seriesQuery: 'coda_demand{namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: avg by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[5m]))
