# All that a gateway needs. Apply it to a namespace that holds nothing but sandboxes:
# whoever may create pods or exec there controls everything in it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sandbox-kernel
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sandbox-kernel
rules:
  # patch changes the label that cuts a pod off.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, patch, delete]
  # For a box's stream. A WebSocket needs get, and newer clusters ask for create too.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # patch frees a claim from its owner when it holds work that never came back,
  # and wakes a scheduler that has missed a claim's binding.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, get, patch, delete]
  # To tell the user why a pod does not start.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # To check that no other policy gives a sandbox a network.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sandbox-kernel
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sandbox-kernel
subjects:
  - kind: ServiceAccount
    name: sandbox-kernel
