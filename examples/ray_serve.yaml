# For `serve deploy`, or for a RayService's serveConfigV2. Every node needs sgl-mm with its ray extra.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
  keep_alive_timeout_s: 75

applications:
  - name: sgl_mm
    route_prefix: /
    import_path: sgl_mm.replicas.application:build
    args:  # the server's flags
      model_path: Qwen/Qwen2.5-VL-7B-Instruct
      max_running_requests: 64
    deployments:
      - name: Ingress
        num_replicas: 1  # each has its own memory of which replica holds what
        ray_actor_options: {num_cpus: 1}
      - name: Replica
        ray_actor_options: {num_gpus: 1, num_cpus: 4}  # tp_size * pp_size GPUs
        autoscaling_config:
          min_replicas: 2
          max_replicas: 16
          target_ongoing_requests: 48  # under max_running_requests, so that a new replica loads before requests queue
          upscale_delay_s: 15
          downscale_delay_s: 600  # a replica that leaves takes its caches along
