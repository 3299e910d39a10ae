# LiteLLM in front of two Coda servers. A new task goes to the second if it would wait for over a
# minute at the first. Set FIRST_URL, SECOND_URL and CODA_API_KEY, and put your model's name in.
model_list:
  - model_name: MODEL
    litellm_params:
      model: hosted_vllm/MODEL
      api_base: os.environ/FIRST_URL
      api_key: os.environ/CODA_API_KEY
      order: 1
      extra_headers: {x-coda-max-expected-wait-s: "60"}
  - model_name: MODEL
    litellm_params:
      model: hosted_vllm/MODEL
      api_base: os.environ/SECOND_URL
      api_key: os.environ/CODA_API_KEY
      order: 2

router_settings:
  # A server that refuses a new task must still get the requests of the tasks that it is running.
  disable_cooldowns: true
  num_retries: 0
  timeout: 7200

litellm_settings:
  # LiteLLM does not pass Coda's keep-alives on, so it must send its own.
  sse_keepalive_ping_interval_seconds: 30

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
  # The clients' headers carry the agents' session ids.
  forward_client_headers_to_llm_api: true
