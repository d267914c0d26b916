# Cross-entropy of logits [..., classes] against integer targets [...]; -100 is ignored.
name: classification
