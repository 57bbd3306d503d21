# An init container that prevents training on a faulty node. NOT RUN on a Kubernetes cluster: a real
# API server accepts it, and the tests run its commands on stand-in GPUs. It needs Kubernetes 1.26.
# The image is your own, with gpulaunch and torch in it.
#
# `kubectl describe pod` shows the node, and our last lines. A new pod would most likely get the same
# node, so a failed check ends the Job. Add that node to the list below, and apply the Job again.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 0 # gpulaunch restarts the ranks itself, and checks the GPUs each time
  podFailurePolicy:
    rules:
      - action: Ignore # a pod that was evicted or preempted is replaced
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 660 # gpulaunch waits up to 600 s for a checkpoint
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/hostname, operator: NotIn, values: [a-bad-node]}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
      initContainers:
        - name: check
          image: my-training-image
          command: [gpulaunch, check, --expect-gpus, "8", --min-busbw, "200"]
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: train
          image: my-training-image
          command: [gpulaunch, --gpus, all, --max-restarts, "2", train.py]
          env:
            - name: NODE_NAME # for gpulaunch to name a bad node
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
