# A sandbox's pod has no network. Its connections leave through the gateway, over the API server.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandbox-kernel-none
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/managed-by: sandbox-kernel
  policyTypes: [Ingress, Egress]
---
# Until it is cut off, and before the guest's container exists, a pod and the gateway's canary pod reach each other.
# That shows that their later failure to do so comes from the cut.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandbox-kernel-proving
spec:
  podSelector:
    matchLabels:
      sandbox-kernel.network: proving
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              sandbox-kernel.network: proving
      ports:
        - port: 29501
  egress:
    - to:
        - podSelector:
            matchLabels:
              sandbox-kernel.network: proving
      ports:
        - port: 29501
