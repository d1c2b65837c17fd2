# The server that `python -m backends.s3.serve` starts. For AWS, name your bucket and remove
# storage_options: credentials then come from the environment, the profile or the machine's role.
run_name: example
checkpoint:
  url: s3://checkpoints/${run_name}
  autoresume: true
  save_interval: 500
  keep_last: 3
  storage_options:
    endpoint_url: ${oc.env:AWS_ENDPOINT_URL,"http://127.0.0.1:9000"}
    key: ${oc.env:AWS_ACCESS_KEY_ID,ckptio}
    secret: ${oc.env:AWS_SECRET_ACCESS_KEY,ckptio-local-only}
