# Helm values for prometheus-adapter: each pod's demand, over its workers and the last five minutes.
rules:
  custom:
    - seriesQuery: 'coda_demand{namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: avg by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[5m]))
