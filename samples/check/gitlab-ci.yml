# Checks a GPU runner before the jobs that train on it. This sample has not been run.
gpu-check:
  stage: .pre
  tags: [gpu]
  script:
    - gpulaunch check --expect-gpus 8 --min-busbw 200 --junit check.xml
  artifacts:
    when: always
    reports:
      junit: check.xml
