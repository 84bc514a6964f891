# Every shim reports the same gauges for the fleet, so those take `max`. Requests are summed over the shims.
# dpmesh_problem gives the reasons that /health, `dpctl top` and the dashboard give.
groups:
  - name: dpmesh
    rules:
      - alert: DpmeshShimDown
        expr: up{job="dpmesh"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The shim at {{ $labels.instance }} cannot be scraped
          description: Check that it runs, and that Prometheus has a valid API key.

      - alert: DpmeshSchedulerAway
        expr: dpmesh_problem{reason="scheduler_unheard"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The scheduler does not answer the shim at {{ $labels.instance }}
          description: Requests go to the last known replicas in turn, with no queue. Start the scheduler again.

      - alert: DpmeshShimCutOff
        expr: dpmesh_problem{reason="no_replica_reached"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica answers the shim at {{ $labels.instance }}
          description: Run `dpctl doctor` on the shim's host.

      - alert: DpmeshNoReadyReplica
        expr: max by (model) (dpmesh_problem{reason="no_ready_replica"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.model }} is ready
          description: "`dpctl top` shows why. Lengthen this rule's `for` if the model takes longer to load."

      - alert: DpmeshModelGone
        expr: |
          max by (model) (max_over_time(dpmesh_model_ready_replicas[1h])) > 0
          unless max by (model) (dpmesh_model_replicas)
          and on () max(dpmesh_scheduler_up) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Every replica of {{ $labels.model }} has left the mesh
          description: If that was not meant, check the hosts that ran them. The alert ends after an hour.

      - alert: DpmeshReplicaBroken
        # A replica in a crash loop is also starting and loading in turn.
        expr: max by (model, replica) (max_over_time(dpmesh_problem{reason="replica_broken"}[2m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.replica }} of {{ $labels.model }} is broken
          description: "`dpctl top` shows its last error, and `dpctl replicas logs` its log."

      - alert: DpmeshReplicaLost
        expr: max by (model, replica) (dpmesh_problem{reason="replica_lost"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.replica }} of {{ $labels.model }} vanished without being stopped
          description: Check its host. The alert ends when a replica takes its place, or after ten minutes.

      - alert: DpmeshMixedWeights
        expr: max by (model) (dpmesh_problem{reason="mixed_weights"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Replicas of {{ $labels.model }} have different weights, and no rollout is under way
          description: "`dpctl status` names the weights."

      - alert: DpmeshReplicaKeepsRestarting
        expr: max by (model, replica) (increase(dpmesh_replica_restarts[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.replica }} has restarted three times in half an hour
          description: "`dpctl top` shows its last error, and `dpctl replicas logs` its log."

      - alert: DpmeshTooFewReplicas
        expr: max by (model) (dpmesh_model_ready_replicas) < max by (model) (dpmesh_model_wanted_replicas)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has fewer ready replicas than it should"
          description: "`dpctl top` shows those that are pending or broken."

      - alert: DpmeshQueueDoesNotEmpty
        expr: max by (model) (dpmesh_model_queued_requests) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} have been queued for ten minutes on end
          description: That is expected during a batch job. Otherwise add replicas.

      - alert: DpmeshRequestsFail
        expr: |
          sum(rate(dpmesh_request_duration_seconds_count{
            outcome=~"internal|replica_lost|no_replica|no_scheduler|queue_full|timed_out"
          }[5m]))
          / sum(rate(dpmesh_request_duration_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail through no fault of the caller"
          description: The `outcome` label of dpmesh_request_duration_seconds gives the reasons.

      - alert: DpmeshSloMissed
        # The scheduler counts these, so every shim reports the same. It takes 20 requests to judge.
        expr: |
          max by (model) (increase(dpmesh_slo_requests_total{verdict="met"}[15m]))
          / (sum by (model) (max by (model, verdict) (increase(dpmesh_slo_requests_total[15m]))) >= 20)
          < max by (model) (dpmesh_slo_share)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of requests for {{ $labels.model }} meet its SLO
          description: The `verdict` label of dpmesh_slo_requests_total says how they miss. Add replicas, or see `dpctl slo`.

      - alert: DpmeshSloUnattainable
        expr: max by (model) (dpmesh_problem{reason="slo_unattainable"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Even an idle replica of {{ $labels.model }} cannot meet its SLO
          description: "`dpctl slo` says why. More replicas will not help."

      - alert: DpmeshSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (gen_ai_request_model, le) (rate(gen_ai_server_time_to_first_token_seconds_bucket[5m]))
          ) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One stream in twenty waits over 5 s for a first token from {{ $labels.gen_ai_request_model }}
          description: "`dpctl explain` shows where a request's time went."
