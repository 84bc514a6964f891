version: v2
plugins:
  - local: protoc-gen-ts_proto
    out: generated
    # Incarnations and seeds use all 64 bits, which a JavaScript number would round.
    opt: [outputServices=grpc-js, esModuleInterop=true, forceLong=bigint]
