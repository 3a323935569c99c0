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

      - alert: DispatcherNoFeeds
        expr: sum by (job) (dispatcher_feeds) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "No instance of dispatcherd has a feed"

      - alert: DispatcherConfigRefused
        expr: dispatcher_config_valid == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "dispatcherd {{ $labels.instance }} has refused its new config"

      - alert: DispatcherRestartNeeded
        expr: dispatcher_config_restart_needed == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "dispatcherd {{ $labels.instance }} needs a restart to apply its config"

  # Each problem is recorded for each feed and then counted, so that an outage raises one alert
  # however many feeds there are. A rule uses the results of those above it, so keep their order.
  - name: feeds
    rules:
      - record: feed:dispatcher:problem
        labels: { problem: paused }
        expr: max by (job, feed) (dispatcher_paused) == 1

      - record: feed:dispatcher:problem
        labels: { problem: halted }
        expr: >-
          max by (job, feed) (dispatcher_halted) == 1
          unless on (job, feed) feed:dispatcher:problem{problem=~"paused"}

      - record: feed:dispatcher:problem
        labels: { problem: not_ready }
        expr: >-
          min by (job, feed) (dispatcher_ready) == 0
          unless on (job, feed) feed:dispatcher:problem{problem=~"paused|halted"}

      - record: feed:dispatcher:problem
        labels: { problem: unowned }
        expr: >-
          max by (job, feed) (dispatcher_leader) == 0
          unless on (job, feed) feed:dispatcher:problem{problem=~"paused|halted|not_ready"}

      - record: feed:dispatcher:problem
        labels: { problem: lagging }
        expr: >-
          max by (job, feed) (dispatcher_lag_seconds) > 60
          unless on (job, feed) feed:dispatcher:problem{problem=~"paused|halted|not_ready"}

      # Among many feeds, an idle feed saves only every 5 minutes.
      - record: feed:dispatcher:problem
        labels: { problem: checkpoint_stale }
        expr: >-
          max by (job, feed) (dispatcher_checkpoint_age_seconds) > 600
          unless on (job, feed) feed:dispatcher:problem{problem=~"paused|halted|not_ready"}

      # A counter can rise before its first scrape, which increase() alone would miss.
      - record: feed:dispatcher:problem
        labels: { problem: quarantined }
        expr: >-
          max by (job, feed) (
            increase(dispatcher_quarantined_total[1h]) > 0
            or (dispatcher_quarantined_total > 0 unless dispatcher_quarantined_total offset 1h))

      - record: feed:dispatcher:problem
        labels: { problem: replayed }
        expr: >-
          max by (job, feed) (
            increase(dispatcher_replays_total[1h]) > 0
            or (dispatcher_replays_total > 0 unless dispatcher_replays_total offset 1h))

      - record: feed:dispatcher:problem
        labels: { problem: unroutable }
        expr: sum by (job, feed) (increase(dispatcher_unroutable_total{job="dispatcherd"}[10m])) > 0

      - record: feed:dispatcher:problem
        labels: { problem: refused }
        expr: sum by (job, feed) (rate(dispatcher_nacked_total[2m])) > 0

      - record: feed:dispatcher:problem
        labels: { problem: reconnecting }
        expr: sum by (job, feed) (increase(dispatcher_reconnects_total[15m])) > 5

      - record: job:dispatcher:problem_feeds
        expr: count by (job, problem) (feed:dispatcher:problem)

      # Feeds are named up to 10, and counted from 6. Without that overlap, a number that keeps
      # crossing the limit would restart the `for` of both alerts, and neither would fire.
      - record: feed:dispatcher:named_problem
        expr: feed:dispatcher:problem unless on (job, problem) job:dispatcher:problem_feeds > 10

      - alert: DispatcherManyFeedsFailing
        expr: job:dispatcher:problem_feeds{problem=~"halted|not_ready|unowned"} > 5
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} feeds have the problem {{ $labels.problem }}"

      - alert: DispatcherManyFeedsDegraded
        expr: job:dispatcher:problem_feeds{problem!~"halted|not_ready|unowned|paused"} > 5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} feeds have the problem {{ $labels.problem }}"

      - alert: DispatcherManyFeedsPaused
        expr: job:dispatcher:problem_feeds{problem="paused"} > 5
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} feeds are paused"

      - alert: DispatcherFeedHalted
        expr: feed:dispatcher:named_problem{problem="halted"}
        labels: { severity: critical }
        annotations:
          summary: "Feed {{ $labels.feed }} has halted"

      - alert: DispatcherFeedUnowned
        expr: feed:dispatcher:named_problem{problem="unowned"}
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No instance publishes feed {{ $labels.feed }}"

      - alert: DispatcherFeedNotReady
        expr: feed:dispatcher:named_problem{problem="not_ready"}
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Feed {{ $labels.feed }} is connecting or stalled"

      - alert: DispatcherFeedPaused
        expr: feed:dispatcher:named_problem{problem="paused"}
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "Feed {{ $labels.feed }} is still paused"

      - alert: DispatcherLagging
        expr: feed:dispatcher:named_problem{problem="lagging"}
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Feed {{ $labels.feed }} is {{ $value | humanizeDuration }} behind"

      - alert: DispatcherCheckpointStale
        expr: feed:dispatcher:named_problem{problem="checkpoint_stale"}
        labels: { severity: warning }
        annotations:
          summary: "Feed {{ $labels.feed }} has saved nothing for {{ $value | humanizeDuration }}"

      - alert: DispatcherQuarantined
        expr: feed:dispatcher:named_problem{problem="quarantined"}
        labels: { severity: warning }
        annotations:
          summary: "Feed {{ $labels.feed }} passed over a commit"

      - alert: DispatcherReplayed
        expr: feed:dispatcher:named_problem{problem="replayed"}
        labels: { severity: warning }
        annotations:
          summary: "Feed {{ $labels.feed }} lost its position and replayed"

      - alert: DispatcherUnroutable
        expr: feed:dispatcher:named_problem{problem="unroutable"}
        labels: { severity: warning }
        annotations:
          summary: "Messages of feed {{ $labels.feed }} match no queue"

      - alert: DispatcherRefused
        expr: feed:dispatcher:named_problem{problem="refused"}
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The broker refuses messages of feed {{ $labels.feed }}"

      - alert: DispatcherReconnecting
        expr: feed:dispatcher:named_problem{problem="reconnecting"}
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
