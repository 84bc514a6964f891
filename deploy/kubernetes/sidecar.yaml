# An application with a shim of its own, so that tokens come from the replicas in one hop.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: my-app
spec:
  selector:
    matchLabels: &labels {app.kubernetes.io/name: my-app}
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 60
      initContainers:
        - name: shim
          restartPolicy: Always  # a sidecar: it starts before the application, and stops after it
          image: registry.example.com/dpmesh:control
          command: [dpctl, shim, --host, 0.0.0.0]  # probes come to the pod's address
          env:
            - {name: DPCTL_SCHEDULER, value: "dpmesh-scheduler:7070,dpmesh-standby:7070"}
            - name: DPCTL_TOKEN
              valueFrom: {secretKeyRef: {name: dpmesh, key: token}}
          startupProbe: {grpc: {port: 7071}, periodSeconds: 1, failureThreshold: 60}
          livenessProbe: {grpc: {port: 7071}, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      containers:
        - name: app
          image: registry.example.com/my-app
          env:
            - {name: OPENAI_BASE_URL, value: "http://127.0.0.1:8000/v1"}
            - name: OPENAI_API_KEY  # one of the keys in the secret `dpmesh`
              valueFrom: {secretKeyRef: {name: my-app, key: api-key}}
