# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: an owner and a standby raise nothing
    interval: 1m
    input_series:
      - { series: 'up{job="dispatcherd",instance="a"}', values: 1x20 }
      - { series: 'dispatcher_leader{job="dispatcherd",instance="a",feed="f"}', values: 1x20 }
      - { series: 'dispatcher_leader{job="dispatcherd",instance="b",feed="f"}', values: 0x20 }
      - { series: 'dispatcher_replays_total{job="dispatcherd",instance="a",feed="f"}', values: 0x20 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 15m, exp_samples: [] }

  - name: a halted feed is not also reported as not ready
    interval: 1m
    input_series:
      - { series: 'dispatcher_halted{instance="a",feed="f"}', values: 1x20 }
      - { series: 'dispatcher_ready{instance="a",feed="f"}', values: 0x20 }
    alert_rule_test:
      - { alertname: DispatcherFeedNotReady, eval_time: 10m, exp_alerts: [] }
      - alertname: DispatcherFeedHalted
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, feed: f }
            exp_annotations: { summary: Feed f has halted on a }

  - name: a replay before the first scrape is seen, and clears after an hour
    interval: 1m
    input_series:
      - { series: 'dispatcher_replays_total{feed="f"}', values: 1x90 }
    alert_rule_test:
      - alertname: DispatcherReplayed
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, feed: f }
            exp_annotations: { summary: Feed f lost its position and replayed }
      - { alertname: DispatcherReplayed, eval_time: 70m, exp_alerts: [] }
