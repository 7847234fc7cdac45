# Headless: its name resolves to every ready pod, and the gateway chooses among them.
apiVersion: v1
kind: Service
metadata:
  name: lockstep-generator
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/component: generator
  ports:
    - name: grpc
      port: 50052
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep-generator
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: generator
  template:
    metadata:
      labels:
        app.kubernetes.io/component: generator
    spec:
      terminationGracePeriodSeconds: 30 # Over --drain-seconds. What is left then resumes elsewhere.
      containers:
        - name: service
          image: lockstep-generator
          args: [generator]
          ports:
            - name: grpc
              containerPort: 50052
          # Health is NOT_SERVING while it loads, which may begin with a download.
          startupProbe:
            grpc: { port: 50052 }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            grpc: { port: 50052 }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: { port: 50052 }
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            # It sizes its threads and its KV cache by these limits.
            limits: { cpu: "4", memory: 12Gi }
          volumeMounts:
            - name: cache
              mountPath: /cache
      volumes:
        - name: cache
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lockstep-generator
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: generator
