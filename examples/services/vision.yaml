# Photographs of 2 megapixels, which the host decodes and resizes.
traced: {program: "models.py:classifier", inputs: Bx3x224x224, image_megapixels: 2}
traffic: {rate_rps: 1000}
slo: {latency_ms: 150}
serving: {host_cores: 8}
prices: {l4: 0.43, l40s: 0.86, h100-sxm: 2.49}
