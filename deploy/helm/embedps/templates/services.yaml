# Where clients connect. With etcd, every pod has a coordinator.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "embedps.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "embedps.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "embedps.selector" . | nindent 4 }}
    {{- if not .Values.etcd.endpoints }}
    app.kubernetes.io/component: head
    {{- end }}
  ports:
    - {name: coordinator, port: 7780, targetPort: coordinator}
---
# Gives each pod a name that follows it from one IP address to the next.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "embedps.name" . }}-pods
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "embedps.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # The head and the nodes become ready only after they have found each other.
  publishNotReadyAddresses: true
  selector:
    {{- include "embedps.selector" . | nindent 4 }}
