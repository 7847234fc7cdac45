# Headless: its name resolves to every ready pod, and the gateway chooses among them.
apiVersion: v1
kind: Service
metadata:
  name: lockstep-tokenizer
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/component: tokenizer
  ports:
    - name: grpc
      port: 50051
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep-tokenizer
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: tokenizer
  template:
    metadata:
      labels:
        app.kubernetes.io/component: tokenizer
    spec:
      terminationGracePeriodSeconds: 30 # Over --drain-seconds. What is left then resumes elsewhere.
      containers:
        - name: service
          image: lockstep-base
          args: [tokenizer]
          ports:
            - name: grpc
              containerPort: 50051
          # Health is NOT_SERVING while it loads, which may begin with a download.
          startupProbe:
            grpc: { port: 50051 }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            grpc: { port: 50051 }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: { port: 50051 }
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 512Mi }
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
  name: lockstep-tokenizer
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: tokenizer
