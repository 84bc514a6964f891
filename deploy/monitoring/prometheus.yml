# Scrapes a mesh through its shim. Put an API key in the file api-key beside this one; on a mesh
# without keys, any word will do.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # List every shim, since each counts its own requests. All report the same gauges for the fleet,
  # and one of them adds vLLM's own metrics for each replica.
  - job_name: dpmesh
    authorization: {type: Bearer, credentials_file: api-key}
    static_configs:
      - targets: ["127.0.0.1:8000"]
