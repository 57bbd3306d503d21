# One job on two pods. NOT RUN on a Kubernetes cluster: a real API server accepts it, and the tests
# start its command, with its variables, in two network namespaces.
#
# `kubectl describe pod` shows why it failed. If the pod runs out of memory, Kubernetes on cgroup v2
# kills gpulaunch too, so there is no report and no restart, and the reason shown is OOMKilled.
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
      terminationGracePeriodSeconds: 660 # gpulaunch waits up to 600 s for a checkpoint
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
            - name: NODE_NAME # for gpulaunch to name a bad node
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
