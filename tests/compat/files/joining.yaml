# A second host. The test puts the scheduler's own address in place of this one.
join: 127.0.0.2:7070
advertise: 127.0.0.4
token_file: token
tls_ca: ca.pem
tls_cert: cert.pem
tls_key: key.pem
tls_name: mesh.test
models:
  - model: org/third
    engine: sim
    replicas: 1
