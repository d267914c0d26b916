# The model and its gradients in fp16, with a loss scale.
name: fp16_weights
