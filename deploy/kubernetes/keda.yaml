# Keeps as many replica pods as the scheduler wants. Prometheus must scrape the shims' /metrics.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: dpmesh-replicas
spec:
  scaleTargetRef: {name: dpmesh-replicas}
  minReplicaCount: 1  # with no pod, nothing would tell the scheduler that the model exists
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metricType: AverageValue  # pods = the query's value / the threshold
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: max(dpmesh_model_wanted_replicas{model="Qwen/Qwen3-8B"})  # each shim reports the same number
        threshold: "1"
        ignoreNullValues: "false"  # while there is no number, keep the pods
