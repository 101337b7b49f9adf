# Clips of 30 s. The decoder makes 100 tokens, and is given its caches at their mean length.
traced:
  name: speech
  audio_s: 30
  stages:
    - {program: "models.py:audio_encoder", inputs: Bx80x3000}
    - {program: "models.py:text_decoder", inputs: Bx1x512 Bx6x2x8x50x64 Bx6x2x8x1500x64, repeats: 100}
traffic: {rate_rps: 200}
slo: {latency_ms: 2000}
prices: {l4: 0.43, l40s: 0.86, h100-sxm: 2.49}
