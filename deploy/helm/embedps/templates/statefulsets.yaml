{{- $name := include "embedps.name" . }}
{{- $domain := include "embedps.podDomain" . }}
{{- $head := printf "%s-head-0.%s" $name $domain }}
{{- $values := .Values }}
{{- $etcd := .Values.etcd }}
{{- $etcdSecrets := dict "etcd-ca" $etcd.caSecret "etcd-cert" $etcd.certSecret "etcd-password" $etcd.passwordSecret }}
{{- $annotations := deepCopy ($values.podAnnotations | default dict) }}
{{- if $values.metrics.annotations }}
{{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "7778" "prometheus.io/path" "/metrics") }}
{{- end }}

{{- range $role := list "head" "node" }}
{{- $own := get $values $role }}
{{- $selector := set (include "embedps.selector" $ | fromYaml) "app.kubernetes.io/component" $role }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-{{ $role }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "embedps.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
  {{- if eq $role "head" }}
  annotations:
    # What the next upgrade is checked against.
    embedps/shards: {{ $values.shards | quote }}
    embedps/nodes: {{ $values.nodes | quote }}
    embedps/replicas: {{ $values.replicas | quote }}
  {{- end }}
spec:
  replicas: {{ eq $role "head" | ternary 1 $values.nodes }}
  serviceName: {{ $name }}-pods
  # On a new cluster no node is ready until all have joined. Updates still go one pod at a time.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge dict $selector ($values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # A Service named embedps would set EMBEDPS_* variables.
      enableServiceLinks: false
      # Makes the pod's pause process PID 1, which reaps what a crash leaves.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: {{ int $values.terminationGracePeriodSeconds }}
      # The files are private to their owner. Under the default fsGroupChangePolicy, each mount opens them
      # to fsGroup, so runAsUser may change.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        {{- with $values.podSecurityContext }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with $values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with $values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with $own.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $own.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $own.antiAffinity }}
      {{- $apart := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $selector) }}
      affinity:
        podAntiAffinity:
          {{ . }}DuringSchedulingIgnoredDuringExecution:
            {{- eq . "required" | ternary $apart (dict "weight" 100 "podAffinityTerm" $apart) | list | toYaml | nindent 12 }}
      {{- end }}
      {{- if $own.zones }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- toYaml $selector | nindent 14 }}
      {{- end }}
      containers:
        - name: embedps
          image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          command: [psctl]
          args:
            {{- if eq $role "head" }}
            - up
            - --shards={{ $values.shards }}
            - --nodes={{ $values.nodes }}
            - --replicas={{ $values.replicas }}
            - --min-replicas={{ $values.minReplicas }}
            {{- with $values.repairAfterSeconds }}
            - --repair-after={{ int . }}
            {{- end }}
            {{- with $etcd.endpoints }}
            - {{ printf "--catalog=etcd://%s/%s" (join "," .) ($etcd.name | default (print $.Release.Namespace "." $.Release.Name)) | quote }}
            {{- end }}
            - --durability={{ $values.durability }}
            - --read-token-file=/etc/embedps/tokens/read-token
            {{- if not $values.tls.existingSecret }}
            - --socket-port=8880
            {{- end }}
            {{- /* With no claim this folder is read-only, so a checkpoint fails and is not spread over the pods. */}}
            - {{ print "--checkpoint-dir=" ($values.checkpoints.uri | default "/var/lib/embedps/checkpoints") | quote }}
            {{- else }}
            - join
            {{- /* The name of all pods lets a node with an empty volume find the cluster without the head. */}}
            - {{ $head }}{{ if $etcd.endpoints }},{{ $domain }}{{ end }}
            {{- if $own.zones }}
            - --zone=$(ZONE)
            {{- end }}
            {{- end }}
            - "--host={{ if $values.ipv6 }}::{{ else }}0.0.0.0{{ end }}"
            - --advertise=$(POD_NAME).{{ $domain }}
            - --http-port=7778
            {{- if $values.tls.existingSecret }}
            - --tls-cert=/etc/embedps/tls/tls.crt
            - --tls-key=/etc/embedps/tls/tls.key
            - --tls-ca=/etc/embedps/tls/ca.crt
            {{- end }}
            {{- if $etcd.caSecret }}
            - --etcd-ca=/etc/embedps/etcd-ca/ca.crt
            {{- end }}
            {{- if $etcd.certSecret }}
            - --etcd-cert=/etc/embedps/etcd-cert/tls.crt
            - --etcd-key=/etc/embedps/etcd-cert/tls.key
            {{- end }}
            {{- with $etcd.user }}
            - {{ print "--etcd-user=" . | quote }}
            - --etcd-password-file=/etc/embedps/etcd-password/password
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- if $own.zones }}
            - name: ZONE
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}
            {{- end }}
            - {name: EMBEDPS_DATA_DIR, value: /var/lib/embedps/data}
            - {name: EMBEDPS_TOKEN_FILE, value: /etc/embedps/tokens/token}
            - {name: EMBEDPS_JOIN_TOKEN_FILE, value: /etc/embedps/tokens/join-token}
            # For psctl under kubectl exec.
            - {name: EMBEDPS_ADDRESS, value: "{{ if $etcd.endpoints }}$(POD_NAME).{{ $domain }}{{ else }}{{ $head }}{{ end }}:7780"}
            {{- if $values.tls.existingSecret }}
            - {name: EMBEDPS_CA_FILE, value: /etc/embedps/tls/ca.crt}
            {{- end }}
          {{- with $values.checkpoints.credentialsSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: 7778}
            {{- if or (eq $role "head") $etcd.endpoints }}
            - {name: join, containerPort: 7779}
            - {name: coordinator, containerPort: 7780}
            {{- end }}
          # It answers during a long recovery too, so there is no startup probe.
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml $own.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/embedps/data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: tokens, mountPath: /etc/embedps/tokens, readOnly: true}
            {{- if $values.tls.existingSecret }}
            - {name: tls, mountPath: /etc/embedps/tls, readOnly: true}
            {{- end }}
            {{- if $values.checkpoints.existingClaim }}
            - {name: checkpoints, mountPath: /var/lib/embedps/checkpoints}
            {{- end }}
            {{- range $volume, $secret := $etcdSecrets }}
            {{- if $secret }}
            - {name: {{ $volume }}, mountPath: /etc/embedps/{{ $volume }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        # Ray's object store needs more than a container's 64 MB.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 512Mi}
        - name: tokens
          secret:
            secretName: {{ include "embedps.tokensSecret" $ | quote }}
        {{- with $values.tls.existingSecret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- with $values.checkpoints.existingClaim }}
        - name: checkpoints
          persistentVolumeClaim:
            claimName: {{ quote . }}
        {{- end }}
        {{- range $volume, $secret := $etcdSecrets }}
        {{- if $secret }}
        - name: {{ $volume }}
          secret:
            secretName: {{ quote $secret }}
        {{- end }}
        {{- end }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $own.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $own.storage.size }}}
{{- end }}
