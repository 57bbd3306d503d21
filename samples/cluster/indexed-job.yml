# One job on two pods. NOT RUN on a Kubernetes cluster: the tests only start its command, with its
# variables, in two network namespaces.
#
#     kubectl create secret generic train --from-literal=secret="$(head -c 32 /dev/urandom | base64)"
#     kubectl apply -f indexed-job.yml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # gives pod 0 the name train-0.train
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0 # gpulaunch restarts the ranks of all pods together
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 60 # more than --shutdown-timeout
      containers:
        - name: train
          image: your-image-with-gpulaunch-and-torch
          command:
            - gpulaunch
            - --gpus=all
            - --nnodes=2
            - --master-addr=train-0.train
            - --max-restarts=2
            - train.py
          env:
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: GPULAUNCH_SECRET
              valueFrom:
                secretKeyRef: {name: train, key: secret}
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
