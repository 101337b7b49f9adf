# Each request scores 50 documents of 256 tokens against its query.
traced: {program: "models.py:reranker", inputs: "Bx256:int64", items: 50, text_tokens: 12800}
traffic: {rate_rps: 300}
slo: {latency_ms: 150}
prices: {l4: 0.43, l40s: 0.86, h100-sxm: 2.49}
