# An init container that prevents training on a faulty node. This sample has not been run.
# The image is your own, with gpulaunch and torch in it.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
      initContainers:
        - name: check
          image: my-training-image
          command: [gpulaunch, check, --expect-gpus, "8", --min-busbw, "200"]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: train
          image: my-training-image
          command: [gpulaunch, --gpus, all, --no-check, train.py]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
