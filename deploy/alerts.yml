# Example alert rules for Prometheus. Name this file under `rule_files`, and scrape each node in a
# job called ebt-node. docs/guides/dashboard.md describes the metrics.
groups:
  - name: ebt-node
    rules:
      - alert: EbtNodeDown
        expr: up{job="ebt-node"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: EbtNodeNotFetching
        expr: ebt_node_sync{state=~"paused|stalled"} == 1
        for: 15m
        labels: {severity: page}
        annotations:
          summary: "Fetching is {{ $labels.state }} at {{ $labels.instance }}."

      - alert: EbtNodeFleetSilent
        expr: >
          sum by (instance) (ebt_node_members{state="silent"})
          > 0.1 * sum by (instance) (ebt_node_members{state!~"revoked|never_heard"})
        for: 15m
        labels: {severity: page}
        annotations:
          summary: "{{ $value }} members are silent at {{ $labels.instance }}, over a tenth of all."

      - alert: EbtNodeMemberSilent
        expr: ebt_node_member_silent_seconds > 86400
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.member }} has been silent for {{ $value | humanizeDuration }}."

      # Entries always wait on a busy relay. The count drops whenever headquarters signs.
      - alert: EbtNodeNoReceipts
        expr: min_over_time(ebt_node_entries_unreceipted[6h]) > 0 and resets(ebt_node_entries_unreceipted[6h]) == 0
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "Entries wait at {{ $labels.instance }}, and no receipt has come for hours."

      - alert: EbtNodeNewFork
        expr: delta(ebt_node_forks[1h]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "An author has signed two histories; run `ebt-node forks` at {{ $labels.instance }}."

      - alert: EbtNodeWarning
        expr: ebt_node_warnings > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} needs attention; `ebt-node status` says why."
