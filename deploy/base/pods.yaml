# What all three deployments share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  # The generator's start-up probe allows 30 minutes, and its image is pulled before that. A gateway
  # is not ready until a generator is.
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    spec:
      # Else the service named lockstep would give every pod LOCKSTEP_PORT=tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: service
          envFrom:
            - configMapRef:
                name: lockstep
            # For LOCKSTEP_API_KEY and HF_TOKEN.
            - secretRef:
                name: lockstep
                optional: true
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
