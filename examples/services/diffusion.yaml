# Images of 512 by 512 in 30 steps, each with and without the prompt. host_ms is for saving the image.
traced:
  name: diffusion
  host_ms: 50
  stages:
    - {program: "models.py:denoiser", inputs: Bx4x64x64, repeats: 60}
    - {program: "models.py:image_decoder", inputs: Bx4x64x64}
traffic: {rate_rps: 5}
slo: {latency_ms: 5000}
prices: {l4: 0.43, l40s: 0.86, h100-sxm: 2.49}
