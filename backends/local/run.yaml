# A folder on this machine. It needs no service.
run_name: example
checkpoint:
  url: runs/${run_name}
  autoresume: true
  save_interval: 500
  keep_last: 3
