# Checks a GPU runner before the job that trains on it. This sample has not been run.
stages: [check, train]

gpu-check:
  stage: check
  tags: [gpu] # a tag of one runner, so that both jobs get the same machine
  script:
    - gpulaunch check --expect-gpus 8 --min-busbw 200 --junit check.xml
  artifacts:
    when: always
    reports:
      junit: check.xml

train:
  stage: train
  tags: [gpu]
  script:
    - gpulaunch --gpus all train.py
