# dpctl up -f examples/mesh.yaml
port: 8000
models:
  - model: Qwen/Qwen3-32B
    name: large
    gpus: [0, 1, 2, 3]        # two replicas, of two GPUs each
    args:
      tensor_parallel_size: 2
      max_model_len: 16384

  - model: Qwen/Qwen3-4B
    name: small
    gpus: 4
    args:
      gpu_memory_utilization: 0.6

  - model: sentence-transformers/all-MiniLM-L6-v2
    name: embedder
    gpus: 4                   # shared with `small`
    args:
      gpu_memory_utilization: 0.2
