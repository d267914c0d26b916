# Several cosine descents, each from the peak.
name: cosine_with_restarts
