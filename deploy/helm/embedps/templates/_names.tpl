{{/*
What every object's name begins with. A Service's must begin with a letter and have no dots, and
a StatefulSet whose name has over 52 characters makes no pods.
*/}}
{{- define "embedps.name" -}}
{{- $name := contains "embedps" .Release.Name | ternary .Release.Name (print .Release.Name "-embedps") -}}
{{- if regexMatch "^[a-z][-a-z0-9]{0,46}$" $name -}}
{{ $name }}
{{- else -}}
embedps-{{ .Release.Name | replace "." "-" | trunc 30 }}-{{ sha256sum .Release.Name | trunc 8 }}
{{- end -}}
{{- end }}

{{/* A pod's name in DNS is its own, a dot, and this. */}}
{{- define "embedps.podDomain" -}}
{{ include "embedps.name" . }}-pods.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "embedps.tokensSecret" -}}
{{ .Values.tokens.existingSecret | default (print (include "embedps.name" .) "-tokens") }}
{{- end }}

{{- define "embedps.selector" -}}
app.kubernetes.io/name: embedps
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "embedps.labels" -}}
{{ include "embedps.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ print .Chart.Name "-" .Chart.Version | replace "+" "_" }}
{{- end }}
