apiVersion: apps/v1
kind: Deployment
metadata:
  name: sandbox-gateway
spec:
  # The gateway's state allows only one writer. For more users, install a release for each shard.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: sandbox-gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sandbox-gateway
      annotations:
        # [service] is read only at the start.
        sandbox-kernel.service: {{ list .Values.service .Values.hub | toJson | sha256sum }}
    spec:
      serviceAccountName: sandbox-kernel
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsUser: 60701
        runAsGroup: 60701
        fsGroup: 60701
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: gateway
          image: {{ required "Set `image` to one built from deploy/gateway/Dockerfile." .Values.image | quote }}
          ports:
            - name: https
              containerPort: 8443
          readinessProbe:
            tcpSocket:
              port: https
            periodSeconds: 2
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: settings, mountPath: /etc/sandbox-kernel/settings, readOnly: true }
            - { name: tls, mountPath: /etc/sandbox-kernel/tls, readOnly: true }
            {{- if .Values.keysSecret }}
            - { name: keys, mountPath: /etc/sandbox-kernel/keys, readOnly: true }
            {{- end }}
            - { name: state, mountPath: /var/lib/sandbox-kernel }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: settings, configMap: { name: sandbox-gateway } }
        - { name: tls, secret: { secretName: {{ quote .Values.tlsSecret }} } }
        {{- if .Values.keysSecret }}
        - { name: keys, secret: { secretName: {{ quote .Values.keysSecret }} } }
        {{- end }}
        - { name: state, persistentVolumeClaim: { claimName: sandbox-gateway } }
        - { name: tmp, emptyDir: { medium: Memory, sizeLimit: 64Mi } }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sandbox-gateway
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.state.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .Values.state.size }}
---
apiVersion: v1
kind: Service
metadata:
  name: sandbox-gateway
spec:
  selector:
    app.kubernetes.io/name: sandbox-gateway
  ports:
    - { name: https, port: 8443, targetPort: https }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandbox-gateway
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: sandbox-gateway
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote .Values.hub.namespace }}
      ports:
        - port: 8443
