# Built from deploy/gateway/Dockerfile.
image: ""
imagePullSecrets: []

# A Secret of the type kubernetes.io/tls, for the name sandbox-gateway.NAMESPACE.svc.
tlsSecret: sandbox-gateway-tls
# A Secret whose entries become the files of /etc/sandbox-kernel/keys, for `from_file`.
keysSecret: ""

hub:
  # Only pods of this namespace may connect to the gateway.
  namespace: jupyterhub
  # By default, Zero to JupyterHub's in that namespace.
  api: ""

# The shared gateway's settings, except [service]. A change needs no restart.
settings: ""
# More keys of [service], such as `sandboxes`, `shard` and `shards`.
service: {}

# For usage, requests and the audit. The claim is kept when the release is removed.
state:
  size: 5Gi
  storageClass: ""

resources:
  requests: { cpu: 250m, memory: 512Mi }
  limits: { memory: 2Gi }
nodeSelector: {}
tolerations: []
