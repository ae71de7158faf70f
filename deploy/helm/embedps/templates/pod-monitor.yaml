{{- if .Values.metrics.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "embedps.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "embedps.labels" . | fromYaml) (.Values.metrics.podMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "embedps.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: http, path: /metrics}
{{- end }}
