version: 1
name: my-t4
extends: T4
memory_gib: 14.74
peak_tflops: {float32: 8.1, float16: 65, int8: 130}
calibration:
  environment: {}
  layer_launch_us: 30
  timings:
  - operator: matmul
    dtype: float32
    sizes: {batch: 1, m: 16384, n: 3072, k: 768}
    ms: 20
