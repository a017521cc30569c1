# Replicas of tokenmill's server on a running Ray cluster. See docs/deployment.md.
#     serve run configs/ray_serve.yaml --working-dir configs --address auto
# Every node needs tokenmill[serve] and ray[serve], and TOKENMILL_API_KEY where Ray was started.
proxy_location: EveryNode
http_options:
  host: 127.0.0.1  # 0.0.0.0 lets other machines in
  port: 8000
applications:
  - name: tokenmill
    route_prefix: /
    import_path: ray_serve:build
    args:  # as for tokenmill serve, with underscores; the model's own options go under `options`
      models: [sentence-transformers/all-MiniLM-L6-v2]
      options: {threads: 1}  # as many as num_cpus below
      # batch_folder: /shared/tokenmill-batches  # turns batches on; every node must see it
    deployments:
      - name: Server
        num_replicas: 2
        ray_actor_options: {num_cpus: 1}
        # Ray's default of 5 would leave a replica's queue too few requests to pack into a pass.
        max_ongoing_requests: 256
        max_queued_requests: 1024
        graceful_shutdown_timeout_s: 60
        logging_config: {enable_access_log: false}
