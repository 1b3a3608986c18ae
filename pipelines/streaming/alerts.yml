# Prometheus rules for `ctr stream --metrics-port 9109`, scraped as the job ctr-stream.
groups:
  - name: ctr-stream
    rules:
      - alert: CtrStreamDown
        expr: up{job="ctr-stream"} == 0
        for: 5m
        annotations:
          summary: The stream is not running, so the served model is ageing.
      - alert: CtrStreamHolding
        expr: ctr_stream_holding == 1
        for: 10m
        annotations:
          summary: The feed looks broken. `holding` in status.json says why.
      - alert: CtrModelStale
        expr: ctr_stream_model_age_seconds > 6 * 3600
        annotations:
          summary: No model has been published for six hours.
      - alert: CtrStreamBehind
        expr: ctr_stream_lag_seconds > 3600
        for: 30m
        annotations:
          summary: The latest event that was read is over an hour old.
      - alert: CtrClicksBehind
        expr: ctr_stream_click_lag_seconds > 2 * 3600
        annotations:
          summary: Clicks are two hours behind impressions. After --lateness, windows close without them.
      - alert: CtrEventsLost
        # A loss is found when the stream restarts, and after a long outage increase() has no earlier sample.
        # So each counter is also compared with its last value that is over an hour old.
        expr: >
          increase(ctr_stream_lost_events_total[1h]) > 0
          or ctr_stream_lost_events_total > last_over_time(ctr_stream_lost_events_total[14d] offset 1h)
          or increase(ctr_stream_bad_files_total[1h]) > 0
          or ctr_stream_bad_files_total > last_over_time(ctr_stream_bad_files_total[14d] offset 1h)
          or increase(ctr_stream_overflow_impressions_total[1h]) > 0
          or ctr_stream_overflow_impressions_total > last_over_time(ctr_stream_overflow_impressions_total[14d] offset 1h)
        annotations:
          summary: Events were trimmed unread, were in a damaged file, or found no room in the joiner.
      - alert: CtrBadEvents
        expr: rate(ctr_stream_bad_events_total[15m]) > 0.01 * rate(ctr_stream_events_total[15m])
        annotations:
          summary: Over 1% of the events are going to dead-letters.jsonl.
      - alert: CtrModelPoor
        expr: ctr_stream_normalized_entropy > 1 or abs(ctr_stream_calibration - 1) > 0.25
        for: 1h
        annotations:
          summary: The model is no better than the click rate, or is out by a quarter.
