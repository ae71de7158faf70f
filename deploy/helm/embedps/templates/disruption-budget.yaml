{{- if .Values.disruptionBudget }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "embedps.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "embedps.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  # A pod that does not serve must not hold up a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "embedps.selector" . | nindent 6 }}
{{- end }}
