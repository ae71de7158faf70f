{{- if not .Values.tokens.existingSecret }}
{{- $name := include "embedps.tokensSecret" . }}
{{- $stored := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "embedps.labels" . | nindent 4 }}
  annotations:
    # The volumes outlive helm uninstall too.
    helm.sh/resource-policy: keep
# helm template cannot see the stored tokens and draws new ones, which must not replace them under running
# pods. If Kubernetes refuses this Secret for that reason, set tokens.existingSecret.
immutable: true
data:
  {{- range list "token" "read-token" "join-token" }}
  {{ . }}: {{ dig "data" . (randAlphaNum 43 | b64enc) $stored | quote }}
  {{- end }}
{{- end }}
