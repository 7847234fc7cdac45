apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  selector:
    app.kubernetes.io/component: gateway
  ports:
    - name: http
      port: 8000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep-gateway
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/component: gateway
    spec:
      terminationGracePeriodSeconds: 135 # Over the pause below plus --drain-seconds.
      containers:
        - name: service
          image: lockstep-base
          args:
            - gateway
            - --tokenizer=lockstep-tokenizer:50051
            - --generator=lockstep-generator:50052
            # A stream cannot move to another gateway, so it gets the time to finish.
            - --drain-seconds=120
          ports:
            - name: http
              containerPort: 8000
          lifecycle:
            # Requests still arrive until every node has heard that this pod is going.
            preStop:
              exec:
                command: [sleep, "5"]
          readinessProbe:
            httpGet: { path: /health, port: 8000 }
            periodSeconds: 5
            timeoutSeconds: 10
          # Not /health: it fails with no generator, and a restart would cut the waiting streams.
          livenessProbe:
            tcpSocket: { port: 8000 }
            initialDelaySeconds: 10
          resources:
            requests: { cpu: "1", memory: 256Mi }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lockstep-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: gateway
