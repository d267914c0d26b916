# Logits [..., labels] against targets of that shape, each 0, 1 or a probability.
name: multilabel
