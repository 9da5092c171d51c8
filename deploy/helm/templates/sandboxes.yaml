{{- /* The rights and the network of the engine, as for a gateway that is installed without Helm. */ -}}
{{ .Files.Get "files/role.yaml" }}
---
{{ .Files.Get "files/network-policy.yaml" }}
