# This autoscaler needs prometheus-adapter, with the rule in prometheus-adapter.values.yml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: coda
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: coda}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: coda_demand}
        target: {type: AverageValue, averageValue: 700m}
  behavior:
    # A new pod takes minutes to start, and gets only new sessions.
    scaleUp:
      stabilizationWindowSeconds: 120
      policies:
        - {type: Percent, value: 50, periodSeconds: 600}
    # Removing a pod loses its sessions' KV, which other pods must compute again.
    scaleDown:
      stabilizationWindowSeconds: 1800
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
