# This manifest runs the server with one card for each replica. The cluster needs Intel's Gaudi device
# plugin, the image from the Dockerfile, and a secret:
#   kubectl create secret generic hpu-mm --from-literal=HF_TOKEN=... --from-literal=VLLM_API_KEY=...
# For eight cards in one pod, add --data-parallel-size=8 to the arguments, and multiply the resources by eight.
apiVersion: apps/v1
kind: StatefulSet  # Each replica gets a separate volume, because the recipe cache must be on a local disk.
metadata:
  name: hpu-mm
spec:
  serviceName: hpu-mm
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: hpu-mm}
  template:
    metadata:
      labels: {app: hpu-mm}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: 150  # This covers the preStop pause and --drain-seconds.
      enableServiceLinks: false
      hostIPC: true  # Intel's examples set hostIPC, SYS_NICE and huge pages too.
      containers:
        - name: server
          image: hpu-mm:latest
          imagePullPolicy: IfNotPresent  # with the tag latest, Kubernetes would otherwise ignore a local image
          securityContext:
            capabilities: {add: [SYS_NICE]}
          args:
            - serve
            - meta-llama/Llama-3.2-11B-Vision-Instruct
            - --host=0.0.0.0
            - --max-model-len=4096
            - --download-dir=/cache/models
            - --recipe-cache=/cache/recipes
            - --drain-seconds=120
            - --log-format=json
          envFrom:
            - secretRef: {name: hpu-mm}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "8", memory: 48Gi}
            # Intel's example asks for 95000Mi of huge pages. With an eighth of that, eight replicas share a host.
            # Lower the huge pages if `kubectl describe node` lists fewer.
            limits: {habana.ai/gaudi: 1, memory: 48Gi, hugepages-2Mi: 11874Mi}
          # /live answers from the start of loading, and /ready once every bucket is warm. So no download or
          # warm-up, however long, gets the pod killed.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 20
            timeoutSeconds: 20
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:  # This pause delays SIGTERM until the service has stopped sending requests.
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: hpu-mm
spec:
  selector: {app: hpu-mm}
  ports:
    - {name: http, port: 8000, targetPort: http}
