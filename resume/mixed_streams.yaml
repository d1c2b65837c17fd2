run_name: ${oc.env:RUN_NAME,mixed-streams}
bucket: s3://${oc.env:BUCKET,checkpoints}
epochs: 2
batch_size: 16
eval_interval: 4
data:
  remote: ${bucket}/data
  cache: ${oc.env:RUNS,runs}/${run_name}-cache
  epoch_size: 192
  mix: {web: 0.5, code: 0.3, books: 0.2}
checkpoint:
  url: ${bucket}/${run_name}
  save_interval: 5
  keep_last: 2
