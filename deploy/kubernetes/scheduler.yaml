apiVersion: v1
kind: Service
metadata:
  name: dpmesh-scheduler
spec:
  selector: {app.kubernetes.io/name: dpmesh, app.kubernetes.io/component: scheduler}
  ports:
    - {name: grpc, port: 7070}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dpmesh-scheduler
spec:
  replicas: 1
  strategy: {type: Recreate}  # two behind one address would each see part of the fleet
  selector:
    matchLabels: &labels {app.kubernetes.io/name: dpmesh, app.kubernetes.io/component: scheduler}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      volumes:  # a mounted secret follows edits, which a variable would not
        - {name: keys, secret: {secretName: dpmesh, items: [{key: keys, path: keys}]}}
      containers:
        - name: scheduler
          image: dpmesh:control
          command: [dpctl, scheduler, --listen, "0.0.0.0:7070", --api-key-file, /etc/dpmesh/keys]
          env:
            - name: DPCTL_TOKEN
              valueFrom: {secretKeyRef: {name: dpmesh, key: token}}
          volumeMounts:
            - {name: keys, mountPath: /etc/dpmesh, readOnly: true}
          ports:
            - {name: grpc, containerPort: 7070}
          readinessProbe: {grpc: {port: 7070}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7070}, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
