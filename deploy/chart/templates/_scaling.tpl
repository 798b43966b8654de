{{/*
KEDA's triggers for one entry of service.scaling.agents. It takes a dict of root, name and agent.

There is a trigger for each consumer in which the agent's work queues, and none for those that hold its timers.
A trigger fails if its consumer does not exist, so this has to agree with consumers_of in handfast/bus/consumer.py.
*/}}
{{- define "handfast.triggers" -}}
{{- $scaling := .root.Values.service.scaling }}
{{- $where := printf "service.scaling.agents.%s" .name }}
{{- $agent := .agent | default dict }}
{{- if kindIs "string" $agent }}{{ $agent = dict "input" $agent }}{{ end }}
{{- if not (kindIs "map" $agent) }}
  {{- fail (printf "set %s to the event type that it subscribes to, or to {} if it is only called" $where) }}
{{- end }}
{{- $keys := list "input" "kind" "line" "concurrency" "waitsFor" "undo" }}
{{- range keys $agent }}{{ if not (has . $keys) }}
  {{- fail (printf "%s has the unknown key %s. The keys are %s" $where . (join ", " $keys)) }}
{{- end }}{{ end }}
{{- $kind := $agent.kind | default "agent" }}
{{- if not (has $kind (list "agent" "join" "flow")) }}
  {{- fail (printf "set %s.kind to agent, join or flow" $where) }}
{{- else if and (eq $kind "join") (not $agent.input) }}
  {{- fail (printf "set %s.input to the type of the join's trigger" $where) }}
{{- else if and (eq $kind "join") $agent.line }}
  {{- fail (printf "%s is a join, which has no line. Remove that key" $where) }}
{{- else if and $agent.waitsFor (or (eq $kind "agent") (not (kindIs "slice" $agent.waitsFor))) }}
  {{- fail (printf "%s.waitsFor takes a list of event types, and needs the kind join or flow" $where) }}
{{- else if and (hasKey $agent "concurrency") (lt (int $agent.concurrency) 1) }}
  {{- fail (printf "set %s.concurrency to a whole number above 0" $where) }}
{{- end }}

{{- $consumers := list "mail" }}
{{- with $agent.input }}{{ $consumers = append $consumers (printf "input~%s" .) }}{{ end }}
{{- if or (ne $kind "join") $agent.undo }}{{ $consumers = append $consumers "calls" }}{{ end }}
{{- if eq $kind "flow" }}{{ $consumers = append $consumers "replies" }}{{ end }}
{{- range $agent.waitsFor }}{{ $consumers = append $consumers (printf "watch~%s" .) }}{{ end }}
{{- $threshold := int ($agent.concurrency | default $scaling.backlogPerReplica) }}
{{- if $agent.line }}
  {{- /*
  A line keeps its backlog to itself, and its consumers show little more than the steps that are running.
  So the threshold lies below a replica's slots, and replicas are added for as long as the slots stay full.
  */}}
  {{- $consumers = append $consumers "dispatches" }}
  {{- $slots := $agent.concurrency | default (ternary 32 16 (eq $kind "flow")) }}
  {{- $threshold = max 1 (div (mul $slots 3) 4) }}
{{- end }}

{{- range $consumers }}
- type: nats-jetstream
  metadata:
    natsServerMonitoringEndpoint: {{ quote $scaling.monitor }}
    account: {{ quote $scaling.account }}
    stream: {{ printf "%s_log" $.root.Values.nats.namespace | quote }}
    consumer: {{ printf "%s~%s" $.name (replace "." "~" .) | quote }}
    lagThreshold: {{ quote $threshold }}
{{- end }}
{{- end }}
