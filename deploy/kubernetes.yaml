# Needs an image from Dockerfile.cpu, a claim `lensport-bundle` that holds a bundle, and:
#   kubectl create secret generic lensport --from-literal=token=TOKEN --from-literal=digest=DIGEST
# For CUDA, use the image of Dockerfile.cuda and add `nvidia.com/gpu: 1` to the limits.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lensport
spec:
  replicas: 2
  selector:
    matchLabels: {app: lensport}
  template:
    metadata:
      labels: {app: lensport}
    spec:
      # Kubernetes would otherwise set LENSPORT_PORT to the Service's tcp:// address.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause before stopping, 25 s of draining, and time for the last lines.
      terminationGracePeriodSeconds: 40
      containers:
        - name: lensport
          image: lensport:cpu
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: LENSPORT_TOKEN
              valueFrom: {secretKeyRef: {name: lensport, key: token}}
            - name: LENSPORT_DIGEST
              valueFrom: {secretKeyRef: {name: lensport, key: digest}}
            # Eight full contexts of the demo model then fit the memory below.
            - {name: LENSPORT_MAX_CONTEXT, value: "2048"}
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {cpu: "2", memory: 3Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Lets the Service forget this replica before it stops admitting.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: bundle, mountPath: /bundle, readOnly: true}
            # waitress spools large request bodies here.
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: bundle
          persistentVolumeClaim: {claimName: lensport-bundle, readOnly: true}
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: lensport
spec:
  selector: {app: lensport}
  ports:
    - {name: http, port: 80, targetPort: http}
