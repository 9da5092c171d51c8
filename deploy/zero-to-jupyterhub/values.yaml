# For Zero to JupyterHub 4, beside the chart in deploy/helm, released into the namespace `sandboxes`.
# singleuser.image must have sandbox-kernel installed. It needs no engine, and no right in the cluster.
hub:
  services:
    sandbox:
      display: false
  loadRoles:
    user:
      scopes: [self, "access:services!service=sandbox"]
    server:
      scopes: ["users:activity!user", "access:servers!server", "access:services!service=sandbox"]
  networkPolicy:
    # The gateway asks the Hub who owns each token.
    ingress:
      - from:
          - &gateway
            namespaceSelector:
              matchLabels:
                kubernetes.io/metadata.name: sandboxes
            podSelector:
              matchLabels:
                app.kubernetes.io/name: sandbox-gateway
        ports:
          - port: 8081

singleuser:
  networkPolicy:
    egress:
      - to: [*gateway]
        ports:
          - port: 8443
  extraFiles:
    sandbox-settings:
      mountPath: /etc/jupyter/sandbox.toml
      stringData: |
        [remote]
        url = "https://sandbox-gateway.sandboxes.svc:8443"
        ca_file = "/etc/jupyter/sandbox-ca.pem"

        [profiles.default]
        engine = "remote"

        [ceiling]
        sandbox_only = true
    # Give its text with --set-file singleuser.extraFiles.sandbox-ca.stringData=cert.pem
    sandbox-ca:
      mountPath: /etc/jupyter/sandbox-ca.pem
