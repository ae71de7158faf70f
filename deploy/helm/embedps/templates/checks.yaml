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

{{- /* A cluster that has lost nodes may have been scaled to fewer replicas than it began with. */}}
{{- if and (gt (int .Values.replicas) (int .Values.nodes)) (not .Values.removedNodes) }}
  {{- fail "replicas must not be more than nodes: no two of a shard share one" }}
{{- end }}
{{- if gt (int .Values.minReplicas) (int .Values.replicas) }}
  {{- fail "minReplicas must not be more than replicas" }}
{{- end }}
{{- if and (gt (int .Values.replicas) 1) (eq .Values.durability "none") }}
  {{- fail "replicas need durability journal or fsync" }}
{{- end }}
{{- if and .Values.repairAfterSeconds (eq (int .Values.replicas) 1) }}
  {{- fail "repairAfterSeconds needs two replicas or more" }}
{{- end }}

{{- with .Values.etcd }}
  {{- if and (or .name .caSecret .certSecret .user .passwordSecret) (not .endpoints) }}
    {{- fail "the other values of etcd need etcd.endpoints" }}
  {{- end }}
  {{- if and .certSecret (not .caSecret) }}
    {{- fail "etcd.certSecret needs etcd.caSecret" }}
  {{- end }}
  {{- if ne (empty .user) (empty .passwordSecret) }}
    {{- fail "etcd.user and etcd.passwordSecret go together" }}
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
    {{- fail (print "shards must stay " $shards ", which the cluster began with: psctl scale changes the number") }}
  {{- end }}
  {{- $replicas := get $head.metadata.annotations "embedps/replicas" }}
  {{- if lt (int .Values.replicas) (int $replicas) }}
    {{- fail (print "replicas must be at least " $replicas ": psctl scale lowers the number") }}
  {{- end }}
  {{- range untilStep (int .Values.nodes) (int $nodes) 1 }}
    {{- $pod := print (include "embedps.name" $) "-node-" . }}
    {{- if not (has $pod ($.Values.removedNodes | default list)) }}
      {{- fail (print "nodes must be at least " $nodes ", or " $pod " would go with its shards: run psctl node drain and psctl node remove on it, and then name it in removedNodes") }}
    {{- end }}
  {{- end }}
{{- end }}
