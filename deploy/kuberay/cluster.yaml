# A head with no GPU and no vLLM. GPU workers exist only while replicas are wanted.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: dpmesh
spec:
  rayVersion: 2.61.0
  enableInTreeAutoscaling: true
  # The operator gives the secret's `auth_token` to every Ray container, and uses it to follow the job.
  authOptions: {mode: token, secretName: dpmesh}
  autoscalerOptions:
    idleTimeoutSeconds: 60
  headGroupSpec:
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
    template:
      spec:
        securityContext: {fsGroup: 10001}  # the image's user, which writes to the volume
        volumes:
          - {name: state, persistentVolumeClaim: {claimName: dpmesh-state}}
        containers:
          - name: ray-head
            image: registry.example.com/dpmesh:ray-head
            env:
              - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "60"}  # so that a stopped job drains
              - name: DPCTL_TOKEN
                valueFrom: {secretKeyRef: {name: dpmesh, key: token}}
              - name: DPCTL_API_KEYS
                valueFrom: {secretKeyRef: {name: dpmesh, key: keys, optional: true}}
            ports:  # KubeRay puts them in the Service dpmesh-head-svc
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: openai, containerPort: 8001}  # KubeRay keeps 8000 for Ray Serve
              - {name: inference, containerPort: 7071}
              - {name: scheduler, containerPort: 7070}
            resources:
              limits: {cpu: "4", memory: 8Gi}
            volumeMounts:
              - {name: state, mountPath: /state}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: registry.example.com/dpmesh:ray-worker
              env:
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: dpmesh, key: hf-token, optional: true}}
              resources:
                limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: 1}  # with -tp N, at least N; add any --kv-share to memory
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: dpmesh
spec:
  clusterSelector: {ray.io/cluster: dpmesh}
  entrypoint: >-
    dpctl ray up Qwen/Qwen3-8B --min-replicas 0 --max-replicas 8 --host 0.0.0.0 --port 8001 --state-dir /state
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: registry.example.com/dpmesh:ray-head
          env:
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom: {secretKeyRef: {name: dpmesh, key: auth_token}}
---
# Counts, rollouts and adapters outlast the head pod here.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dpmesh-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
