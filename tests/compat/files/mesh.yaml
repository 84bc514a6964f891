# Every key of a mesh file but the two that joining.yaml has.
listen: 127.0.0.2:0
policy: round-robin
max_queue: 7
max-queue-tokens: 100000
host: 127.0.0.3
port: 0
grpc_port: 0
max_request_mib: 1
shim_workers: 1
drain_timeout: 0.5
stall_timeout: 600
log_dir: logs
insecure: false
token_file: token
api_key: ["sk-listed,tenant=listed"]
api_key_file: keys
tls_ca: ca.pem
tls_cert: cert.pem
tls_key: key.pem
tls_name: mesh.test
TLS-Mutual: yes
models:
  - model: org/first
    name: fixed
    engine: sim
    gpus: [1, 2]
    replicas: 1
    args: &shared
      max_model_len: 120000
      tensor-parallel-size: 2
      enable_lora: false
  - model: org/second
    engine: sim
    min_replicas: 1
    max_replicas: 3
    scale_down_after: 900
    args:
      <<: *shared
      max_model_len: 2048
      tensor-parallel-size: 1
