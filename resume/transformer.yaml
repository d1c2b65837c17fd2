run_name: ${oc.env:RUN_NAME,transformer}
steps: 60
batch_size: 8
context: 64
checkpoint:
  url: ${oc.env:RUNS,runs}/${run_name}
  autoresume: true
  save_interval: 10
  memory_interval: 2
  local_dir: ${oc.env:LOCAL_DIR,null}
  keep_last: 2
