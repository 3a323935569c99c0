# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: an idle owner and a standby raise nothing
    interval: 1m
    input_series:
      - { series: 'up{job="dispatcherd",instance="a"}', values: 1x20 }
      - { series: 'dispatcher_leader{job="dispatcherd",instance="a",feed="f"}', values: 1x20 }
      - { series: 'dispatcher_leader{job="dispatcherd",instance="b",feed="f"}', values: 0x20 }
      - { series: 'dispatcher_replays_total{job="dispatcherd",instance="a",feed="f"}', values: 0x20 }
      - { series: 'dispatcher_checkpoint_age_seconds{job="dispatcherd",instance="a",feed="f"}', values: 310x20 }
      - { series: 'dispatcher_checkpoint_age_seconds{job="dispatcherd",instance="b",feed="f"}', values: 0x20 }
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
          - exp_labels: { severity: critical, problem: halted, feed: f }
            exp_annotations: { summary: Feed f has halted }

  - name: a replay before the first scrape is seen, and clears after an hour
    interval: 1m
    input_series:
      - { series: 'dispatcher_replays_total{feed="f"}', values: 1x90 }
    alert_rule_test:
      - alertname: DispatcherReplayed
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, problem: replayed, feed: f }
            exp_annotations: { summary: Feed f lost its position and replayed }
      - { alertname: DispatcherReplayed, eval_time: 70m, exp_alerts: [] }

  - name: an outage raises one alert, and a halted feed is still named
    interval: 1m
    input_series:
      - { series: 'up{job="dispatcherd",instance="a"}', values: 1x90 }
      - { series: 'dispatcher_ready{feed="1"}', values: 0x20 }
      - { series: 'dispatcher_ready{feed="2"}', values: 0x20 }
      - { series: 'dispatcher_ready{feed="3"}', values: 0x20 }
      - { series: 'dispatcher_ready{feed="4"}', values: 0x20 }
      - { series: 'dispatcher_ready{feed="5"}', values: 0x20 }
      - { series: 'dispatcher_ready{feed="6"}', values: 0x20 }
      - { series: 'dispatcher_ready{feed="7"}', values: 0x20 }
      - { series: 'dispatcher_ready{feed="8"}', values: 0x20 }
      - { series: 'dispatcher_ready{feed="9"}', values: 0x20 }
      - { series: 'dispatcher_ready{feed="10"}', values: 0x20 }
      - { series: 'dispatcher_ready{feed="11"}', values: 0x20 }
      - { series: 'dispatcher_ready{feed="12"}', values: 0x20 }
      - { series: 'dispatcher_lag_seconds{feed="1"}', values: 0+60x20 }
      - { series: 'dispatcher_checkpoint_age_seconds{feed="1"}', values: 0+60x20 }
      - { series: 'dispatcher_leader{feed="2"}', values: 0x20 }
      - { series: 'dispatcher_leader{feed="1"}', values: 1x20 }
      - { series: 'dispatcher_halted{feed="12"}', values: 1x20 }
    promql_expr_test:
      - expr: count by (alertname, feed) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="DispatcherManyFeedsFailing"}', value: 1 }
          - { labels: '{alertname="DispatcherFeedHalted",feed="12"}', value: 1 }

  - name: a paused feed raises nothing for an hour
    interval: 1m
    input_series:
      - { series: 'up{job="dispatcherd",instance="a"}', values: 1x90 }
      - { series: 'dispatcher_paused{feed="f"}', values: 1x90 }
      - { series: 'dispatcher_leader{feed="f"}', values: 0x90 }
    promql_expr_test:
      - expr: count by (alertname, feed) (ALERTS{alertstate="firing"})
        eval_time: 55m
        exp_samples: []
      - expr: count by (alertname, feed) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - { labels: '{alertname="DispatcherFeedPaused",feed="f"}', value: 1 }

  - name: a feed that all instances leave on standby is reported
    interval: 1m
    input_series:
      - { series: 'up{job="dispatcherd",instance="a"}', values: 1x90 }
      - { series: 'dispatcher_ready{feed="f"}', values: 1x20 }
      - { series: 'dispatcher_leader{feed="f"}', values: 0x20 }
    promql_expr_test:
      - expr: count by (alertname, feed) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="DispatcherFeedUnowned",feed="f"}', value: 1 }

  - name: a refused reload is reported until a good one follows
    interval: 1m
    input_series:
      - { series: 'up{job="dispatcherd",instance="a"}', values: 1x90 }
      - { series: 'dispatcher_config_valid{instance="a"}', values: 1x4 0x9 1x9 }
    promql_expr_test:
      - expr: count by (alertname, feed) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="DispatcherConfigRefused"}', value: 1 }
      - expr: count by (alertname, feed) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
