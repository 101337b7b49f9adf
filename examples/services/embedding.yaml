# Passages of 256 tokens.
traced: {program: "models.py:embedder", inputs: "Bx256:int64", text_tokens: 256}
traffic: {rate_rps: 3000}
slo: {latency_ms: 100}
prices: {l4: 0.43, l40s: 0.86, h100-sxm: 2.49}
