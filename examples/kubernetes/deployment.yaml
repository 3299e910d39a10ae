# One worker for each pod, on an 80 GB GPU. docs/kubernetes.md explains it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coda
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels: {app: coda}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app: coda
        llm-d.ai/engine-type: sglang-coda
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "30000"
    spec:
      # This is --coda-drain-s, plus a minute for SGLang to see the signal and stop its workers.
      terminationGracePeriodSeconds: 300
      containers:
        - name: sglang
          image: coda-sglang:local
          args:
            - --model-path=Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8
            - --host=0.0.0.0
            - --port=30000
            - --api-key=$(API_KEY)
            - --admin-api-key=$(ADMIN_API_KEY)
            - --schedule-policy=coda
            - --coda-drain-s=240
            - --tool-call-parser=qwen3_coder
            - --context-length=131072
            - --enable-metrics
            - --enable-hierarchical-cache
            - --hicache-size=96
            - --page-size=64
            - --hicache-storage-backend=fast_file
            - --file-storage-path=/var/cache/sglang-kv
            - '--hicache-storage-backend-extra-config={"max_size": "500G", "min_free_space": "50G"}'
          env:
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: coda, key: api-key}
            - name: ADMIN_API_KEY
              valueFrom:
                secretKeyRef: {name: coda, key: admin-api-key}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            requests: {cpu: "8", memory: 160Gi}
            limits: {memory: 160Gi, nvidia.com/gpu: 1}
          # No probe uses /health, which fails during a drain and can time out on a full server.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 10
            # Half an hour, to download and load the model.
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /metrics, port: http}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 4
          volumeMounts:
            - {name: kv, mountPath: /var/cache/sglang-kv}
            - {name: models, mountPath: /root/.cache/huggingface}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # The KV store is on the node's SSD, so that the next pod on that node can reuse it.
        - name: kv
          hostPath: {path: /mnt/ssd/sglang-kv, type: DirectoryOrCreate}
        - name: models
          hostPath: {path: /mnt/ssd/huggingface, type: DirectoryOrCreate}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: coda
spec:
  selector: {app: coda}
  ports:
    - {name: http, port: 80, targetPort: http}
  # This keeps a session on the pod that has its KV. Behind a proxy, all clients have the same
  # address, so use llm-d.yaml instead.
  sessionAffinity: ClientIP
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: coda
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: coda}
