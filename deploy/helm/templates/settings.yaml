{{- $api := .Values.hub.api | default (printf "http://hub.%s.svc:8081/hub/api" .Values.hub.namespace) -}}
{{- $own := dict "listen" "0.0.0.0:8443" "state" "/var/lib/sandbox-kernel" "hub_api" $api -}}
{{- $_ := set $own "cert_file" "/etc/sandbox-kernel/tls/tls.crt" -}}
{{- $_ := set $own "key_file" "/etc/sandbox-kernel/tls/tls.key" -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: sandbox-gateway
data:
  service.toml: |
    {{- required "Set `settings` to the shared gateway's profiles and groups." .Values.settings | trim | nindent 4 }}

    [service]
    {{- range $key, $value := merge $own .Values.service }}
    {{ $key }} = {{ toJson $value }}
    {{- end }}
