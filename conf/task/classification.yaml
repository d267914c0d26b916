# Cross-entropy of logits [..., classes] against classes [...] or their probabilities; -100 is ignored.
name: classification
