apiVersion: v2
name: sandbox-kernel
description: A JupyterHub's shared gateway, which runs each sandbox as a pod of its namespace
type: application
version: 0.1.0
kubeVersion: ">=1.30.0-0"
