# Three pods that train through crashes, evictions and a lost node: kubectl apply -f resume/kubernetes.yaml
#
# It needs an image with this repository as its working directory, and a claim `runs` that all pods can write to.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # No address of its own: it gives the pods the names train-0.train, train-1.train and so on.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # Restarts of containers count too, and one fault may restart them all.
  backoffLimit: 30
  template:
    metadata:
      labels:
        app: train
    spec:
      subdomain: train
      # A container that fails starts again in its pod, which keeps its emptyDir.
      restartPolicy: OnFailure
      # After SIGTERM, this must be enough for one step and one save.
      terminationGracePeriodSeconds: 180
      # ckptio takes each pod for a node. A replica is of little use on the machine that has the original.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app: train
      # By default the pod of a lost node is replaced only after five minutes.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      containers:
        - name: train
          image: my-training:1
          # `exec` makes torchrun the first process, which alone gets SIGTERM. It passes that on to the ranks.
          command:
            - bash
            - -c
            - >-
              exec torchrun --nnodes 3 --nproc-per-node 1 --max-restarts 5
              --rdzv-backend c10d --rdzv-endpoint train-0.train --rdzv-id train
              --rdzv-conf is_host=$((JOB_COMPLETION_INDEX == 0))
              -m resume.transformer
          env:
            - {name: RUNS, value: /runs}
            - {name: LOCAL_DIR, value: /local}
            # How long torchrun waits for its ranks after SIGTERM. Older releases of torch always wait 30 s.
            - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "170"}
            # Each start of the ranks gets a new store, with no addresses of dead ranks in it.
            - {name: TORCH_DISABLE_SHARE_RDZV_TCP_STORE, value: "1"}
          resources:
            # The snapshots and the replicas count against this limit.
            limits: {memory: 4Gi}
            requests: {memory: 4Gi, cpu: 1, ephemeral-storage: 1Gi}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: local, mountPath: /local}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: runs}
        # To outlive the pod too, use: hostPath: {path: /var/lib/ckptio, type: DirectoryOrCreate}
        - name: local
          emptyDir: {}
