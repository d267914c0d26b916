# Cross-entropy of each next token, with perplexity. The data supplies shifted targets.
name: causal_lm
