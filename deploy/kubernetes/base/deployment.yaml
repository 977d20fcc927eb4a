apiVersion: apps/v1
kind: Deployment
metadata:
  name: bnserve
# The autoscaler owns `replicas`: a number here would be put back by every apply.
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  template:
    spec:
      automountServiceAccountToken: false
      # A Service's link variables would begin with BNSERVE_, like the server's options.
      enableServiceLinks: false
      # The preStop pause, --drain-seconds, and some to spare.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: bnserve}
      containers:
        - name: bnserve
          image: bnserve
          env:
            - name: BNSERVE_STORE
              valueFrom:
                secretKeyRef: {name: bnserve-store, key: url}
            - {name: BNSERVE_DIRECT, value: "[::]:50052"}
            - {name: BNSERVE_TLS_CERT, value: /etc/bnserve/tls/tls.crt}
            - {name: BNSERVE_TLS_KEY, value: /etc/bnserve/tls/tls.key}
            - {name: BNSERVE_TOKEN_FILE, value: /etc/bnserve/tokens/read-write}
            - {name: BNSERVE_READ_TOKEN_FILE, value: /etc/bnserve/tokens/read-only}
            - {name: BNSERVE_LOG_FORMAT, value: json}
          ports:
            - {name: tls-grpc, containerPort: 50051}
            - {name: tcp-direct, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # The server sets its threads and its memory budget from the limits. Small calls keep one
          # core busy at most, so the autoscaler measures against one.
          resources:
            requests: {cpu: 1, memory: 4Gi}
            limits: {cpu: 2, memory: 4Gi}
          # On a new kind of CPU the kernels are compiled first.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          # Lets the pod's address leave DNS before it refuses calls.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/bnserve/tls, readOnly: true}
            - {name: tokens, mountPath: /etc/bnserve/tokens, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: bnserve-tls, defaultMode: 0440}
        - name: tokens
          secret: {secretName: bnserve-tokens, defaultMode: 0440}
