# A nightly check of a self-hosted GPU runner. This sample has not been run.
name: GPU node check
on:
  schedule:
    - cron: "0 3 * * *"
  workflow_dispatch:

jobs:
  check:
    runs-on: [self-hosted, gpu]
    steps:
      - run: gpulaunch check --expect-gpus 8 --min-busbw 200 --junit check.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-check
          path: check.xml
