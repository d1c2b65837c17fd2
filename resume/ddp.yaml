run_name: ${oc.env:RUN_NAME,ddp}
epochs: 3
batch_size: 16
checkpoint:
  url: ${oc.env:RUNS,runs}/${run_name}
  save_interval: 5
  keep_last: 2
