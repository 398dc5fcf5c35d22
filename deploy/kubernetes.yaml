# Command R7B in int4 on a CPU. docs/deploying.md has the secret, and the changes for a GPU.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: command
spec:
  replicas: 1
  selector:
    matchLabels: {app: command}
  template:
    metadata:
      labels: {app: command}
    spec:
      # SGLang finishes the running requests after SIGTERM.
      terminationGracePeriodSeconds: 120
      securityContext: {fsGroup: 1000}
      containers:
        - name: server
          image: sglang-cohere:cpu
          args:
            - --model-path=CohereLabs/c4ai-command-r7b-12-2024
            - --quantization=int4
            - --api-key=$(API_KEY)
          envFrom:
            - secretRef: {name: command}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {cpu: "8", memory: 16Gi}
          # The first start downloads and packs the weights, so it gets half an hour.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          # This route waits for a step of the model, which on a busy CPU takes many seconds.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 5
          volumeMounts:
            - {name: cache, mountPath: /home/server/.cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: command
spec:
  selector: {app: command}
  ports:
    - {name: http, port: 80, targetPort: http}
