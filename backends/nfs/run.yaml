# A folder that every node mounts, with the default options of NFS 3 or 4. rig.py starts the test service.
run_name: example
checkpoint:
  url: ${oc.env:SHARED_FOLDER,/mnt/shared}/${run_name}
  autoresume: true
  save_interval: 500
  keep_last: 3
