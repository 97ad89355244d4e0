# A Ray Serve config. Apply it with `serve deploy deploy/serve.yaml`, or paste it under
# `spec.serveConfigV2` in a KubeRay RayService. Every node needs Shohin's `ray` extra; see docs/guides/replicas.md.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
  keep_alive_timeout_s: 75

applications:
  - name: shohin
    route_prefix: /
    import_path: shohin.api.ray.application:build_app
    runtime_env:
      env_vars:
        # On one loop with Serve's own code, a busy replica sends its tokens in batches.
        RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"

    # The flags of `shohin serve`, by name. Leave `model` out for the default one.
    args:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      quantize: q8_0
      kv_memory: 1GiB
      log_format: json
      # The key is read from SHOHIN_API_KEY in the pods. Without it, the gateway does not start.
      require_api_key: true

    deployments:
      - name: Replica
        num_replicas: 2
        ray_actor_options:
          num_cpus: 4  # also the replica's thread count, unless `args` has `threads`
          num_gpus: 0  # 1 for the CUDA back end
      - name: Gateway
        num_replicas: 1
