# Add this file to `rule_files` in prometheus.yml.
groups:
  - name: coda
    rules:
      - alert: CodaRequestsAreLate
        expr: >
          sum by (instance) (rate(coda_ended_total{on_time="true"}[15m]))
          / sum by (instance) (rate(coda_ended_total[15m])) < 0.9
        for: 15m
        annotations:
          summary: Under 90% of requests are on time. `coda plan` says what would carry the load.
      - alert: CodaIsOverloaded
        expr: avg by (instance) (avg_over_time(coda_overloaded[10m])) > 0.8
        for: 10m
        annotations:
          summary: Requests have been parked for most of twenty minutes. coda_demand says how many workers they need.
      - alert: CodaOldestWait
        expr: max by (instance) (coda_oldest_wait_seconds) > 540
        annotations:
          summary: A request has waited for nine minutes, and most SDKs give up at ten. Add capacity.
      - alert: CodaClientsGiveUp
        expr: sum by (instance) (increase(coda_parked_aborts_total[15m])) > 5
        annotations:
          summary: Clients hang up while parked. Raise their time-out, or add capacity.
      - alert: CodaNewcomersWait
        expr: max by (instance) (coda_expected_wait_seconds) > 600
        for: 5m
        annotations:
          summary: New sessions wait for over ten minutes. See coda queue, and add capacity.
      - alert: CodaComputesAgain
        expr: >
          sum by (instance) (rate(coda_lost_tokens_total{cause="evicted"}[15m]))
          / sum by (instance) (rate(coda_prompt_tokens_total{tier="prefill"}[15m])) > 0.5
        for: 15m
        annotations:
          summary: Over half of prefill repeats KV that was evicted. Add host memory or storage.
      - alert: CodaPrefixesBreak
        expr: >
          sum by (instance) (rate(coda_broken_prefixes_total[15m]))
          / sum by (instance) (rate(coda_arrivals_total[15m])) > 0.1
        for: 15m
        annotations:
          summary: A client or the chat template keeps rewriting history. `coda status` names the cure.
      - alert: CodaFaults
        expr: sum by (instance) (increase(coda_faults_total[15m])) > 0
        annotations:
          summary: One of Coda's decisions failed, and SGLang's took over. See the server's log.
