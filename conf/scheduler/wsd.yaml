# Warm-up, a stable stretch at the peak, and a decay at the end.
name: wsd
