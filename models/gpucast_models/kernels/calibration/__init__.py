"""Fit corrections for one GPU to a few measurements. docs/calibration.md has the method.

The process has a factor for all shapes; one each for the time spent in launch, compute and memory; and local
bumps, by distance in the trees' own features. The fit averages over 24 guesses at how large this GPU's errors
are. Power is fitted in the same way, after runtime. No interval is narrower than about 1.5% each way, or 5%
after one shape.
"""
