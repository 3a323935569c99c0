# Needs a secret with the two URIs:
#   kubectl create secret generic dispatcherd --from-file=mongodb-uri --from-file=rabbitmq-uri
apiVersion: v1
kind: ConfigMap
metadata:
  name: dispatcherd
data:
  dispatcher.toml: |
    watch_config = true

    [mongodb]
    uri_file = "/run/secrets/dispatcherd/mongodb-uri"

    [rabbitmq]
    uri_file = "/run/secrets/dispatcherd/rabbitmq-uri"

    [log]
    format = "json"

    [feed]
    database = "mydb"
    collection = "tw_master_commits"
    exchange = "tw.commits.exchange"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dispatcherd
spec:
  # The pods share the feeds. One runs each feed, and the other stands by.
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: dispatcherd }
  template:
    metadata:
      labels: { app.kubernetes.io/name: dispatcherd }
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
            matchLabels: { app.kubernetes.io/name: dispatcherd }
      containers:
        - name: dispatcherd
          # Replace it with the name that you pushed the image under.
          image: dispatcherd:0.1.0
          args: [--config, /etc/dispatcherd, --http-listen, "0.0.0.0:9464"]
          ports:
            - { name: http, containerPort: 9464 }
          # A restart does not fix a server's outage, so liveness does not ask /readyz.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          # /readyz fails for one halted feed, which would block the rollout of its fix.
          readinessProbe:
            httpGet: { path: /readyz/instance, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/dispatcherd, readOnly: true }
            - { name: secrets, mountPath: /run/secrets/dispatcherd, readOnly: true }
      volumes:
        - name: config
          configMap: { name: dispatcherd }
        - name: secrets
          secret: { secretName: dispatcherd, defaultMode: 288 } # 0440
---
apiVersion: v1
kind: Service
metadata:
  name: dispatcherd
  labels: { app.kubernetes.io/name: dispatcherd }
spec:
  clusterIP: None
  # Metrics matter most while a pod is not ready.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: dispatcherd }
  ports:
    - { name: http, port: 9464, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dispatcherd
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: dispatcherd }
