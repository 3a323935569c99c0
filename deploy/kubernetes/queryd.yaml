# Needs a secret with the two URIs:
#   kubectl create secret generic queryd --from-file=mongodb-uri --from-file=rabbitmq-uri
apiVersion: v1
kind: ConfigMap
metadata:
  name: queryd
data:
  queryd.toml: |
    [mongodb]
    uri_file = "/run/secrets/queryd/mongodb-uri"

    [rabbitmq]
    uri_file = "/run/secrets/queryd/rabbitmq-uri"

    [log]
    format = "json"

    [queries]
    allow = ["shop.*"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: queryd
spec:
  # A lease in MongoDB lets one work, and the other stands by.
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: queryd }
  template:
    metadata:
      labels: { app.kubernetes.io/name: queryd }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: queryd }
      containers:
        - name: queryd
          # Replace it with the name that you pushed the image under.
          image: queryd:0.1.0
          args: [--config, /etc/queryd, --http-listen, "0.0.0.0:9465"]
          ports:
            - { name: http, containerPort: 9465 }
          # A restart does not fix a server's outage, so liveness does not ask /readyz.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            # Raise it with limits.max_total_query_size and limits.max_total_result_size.
            limits: { memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/queryd, readOnly: true }
            - { name: secrets, mountPath: /run/secrets/queryd, readOnly: true }
      volumes:
        - name: config
          configMap: { name: queryd }
        - name: secrets
          secret: { secretName: queryd, defaultMode: 288 } # 0440
---
apiVersion: v1
kind: Service
metadata:
  name: queryd
  labels: { app.kubernetes.io/name: queryd }
spec:
  clusterIP: None
  # Metrics matter most while a pod is not ready.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: queryd }
  ports:
    - { name: http, port: 9465, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: queryd
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: queryd }
