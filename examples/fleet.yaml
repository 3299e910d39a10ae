# Start this fleet with: examples/fleet.sh examples/fleet.yaml
proxy_location: EveryNode
http_options:
  # Use 0.0.0.0 to serve other machines, and then set an api_key.
  host: 127.0.0.1
  port: 8000
applications:
  - name: coda
    import_path: coda_sglang.fleet:build_app
    args:
      replicas: 2
      server:
        model_path: HuggingFaceTB/SmolLM2-135M-Instruct
        # Leave this out to give each replica a GPU.
        device: cpu
        enable_hierarchical_cache: true
