# Scrape the daemons as the jobs dispatcherd and queryd. docs/reference/metrics.md says what to do about
# each alert.
groups:
  - name: dispatcherd
    rules:
      - alert: DispatcherDown
        expr: up{job="dispatcherd"} == 0 or absent(up{job="dispatcherd"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "dispatcherd {{ $labels.instance }} cannot be scraped"

      - alert: DispatcherFeedHalted
        expr: dispatcher_halted == 1
        labels: { severity: critical }
        annotations:
          summary: "Feed {{ $labels.feed }} has halted on {{ $labels.instance }}"

      - alert: DispatcherFeedUnowned
        expr: max by (job, feed) (dispatcher_leader) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No instance publishes feed {{ $labels.feed }}"

      - alert: DispatcherFeedNotReady
        expr: dispatcher_ready == 0 unless dispatcher_halted == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Feed {{ $labels.feed }} is connecting or stalled on {{ $labels.instance }}"

      - alert: DispatcherLagging
        expr: max by (job, feed) (dispatcher_lag_seconds) > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Feed {{ $labels.feed }} is {{ $value | humanizeDuration }} behind"

      - alert: DispatcherCheckpointStale
        expr: max by (job, feed) (dispatcher_checkpoint_age_seconds) > 300
        labels: { severity: warning }
        annotations:
          summary: "Feed {{ $labels.feed }} has saved nothing for {{ $value | humanizeDuration }}"

      # A counter can rise before its first scrape, which increase() alone would miss.
      - alert: DispatcherQuarantined
        expr: >-
          increase(dispatcher_quarantined_total[1h]) > 0
          or (dispatcher_quarantined_total > 0 unless dispatcher_quarantined_total offset 1h)
        labels: { severity: warning }
        annotations:
          summary: "Feed {{ $labels.feed }} passed over a commit"

      - alert: DispatcherReplayed
        expr: >-
          increase(dispatcher_replays_total[1h]) > 0
          or (dispatcher_replays_total > 0 unless dispatcher_replays_total offset 1h)
        labels: { severity: warning }
        annotations:
          summary: "Feed {{ $labels.feed }} lost its position and replayed"

      - alert: DispatcherUnroutable
        expr: sum by (job, feed) (increase(dispatcher_unroutable_total{job="dispatcherd"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Messages of feed {{ $labels.feed }} match no queue"

      - alert: DispatcherRefused
        expr: sum by (job, feed) (rate(dispatcher_nacked_total[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The broker refuses messages of feed {{ $labels.feed }}"

      - alert: DispatcherReconnecting
        expr: sum by (job, feed) (increase(dispatcher_reconnects_total[15m])) > 5
        labels: { severity: warning }
        annotations:
          summary: "Feed {{ $labels.feed }} keeps losing its connections"

  # The rules above also cover the feeds that queryd embeds.
  - name: queryd
    rules:
      - alert: QuerydDown
        expr: up{job="queryd"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "queryd {{ $labels.instance }} cannot be scraped"

      - alert: QuerydNotServing
        expr: max by (job) (queryd_leader * queryd_ready) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No instance of queryd is both active and ready

      - alert: QuerydRunsFailing
        expr: sum by (job) (rate(queryd_run_failures_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Registered queries keep failing
