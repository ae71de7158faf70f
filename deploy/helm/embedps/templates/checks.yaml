{{- /* What values.schema.json cannot check, or cannot explain. */ -}}

{{- with .Values.checkpoints }}
  {{- if and .uri .existingClaim }}
    {{- fail "set checkpoints.uri or checkpoints.existingClaim, not both" }}
  {{- end }}
  {{- if and .credentialsSecret (not .uri) }}
    {{- fail "checkpoints.credentialsSecret needs checkpoints.uri" }}
  {{- end }}
  {{- if regexMatch "^[^/]+//[^/@]*:[^?]*@" (.uri | default "") }}
    {{- fail "whoever can see the pods would see the password in checkpoints.uri: use checkpoints.credentialsSecret" }}
  {{- end }}
  {{- if hasPrefix "file:" (.uri | default "") }}
    {{- fail "for checkpoints in a folder, use checkpoints.existingClaim" }}
  {{- end }}
{{- end }}

{{- if and .Values.metrics.podMonitor.labels (not .Values.metrics.podMonitor.enabled) }}
  {{- fail "metrics.podMonitor.labels needs metrics.podMonitor.enabled" }}
{{- end }}

{{- $head := lookup "apps/v1" "StatefulSet" .Release.Namespace (print (include "embedps.name" .) "-head") }}
{{- /* If the head does not serve, these values may be the very fault that is being mended. */}}
{{- if dig "status" "readyReplicas" 0 $head }}
  {{- $shards := get $head.metadata.annotations "embedps/shards" }}
  {{- $nodes := get $head.metadata.annotations "embedps/nodes" }}
  {{- if ne (int .Values.shards) (int $shards) }}
    {{- fail (print "shards must stay " $shards ": to change it, restore a checkpoint in a new release") }}
  {{- end }}
  {{- if lt (int .Values.nodes) (int $nodes) }}
    {{- fail (print "nodes must be at least " $nodes ": a shard stays on the node that has its volume") }}
  {{- end }}
{{- end }}
