# The model and its gradients in bf16.
name: bf16_weights
