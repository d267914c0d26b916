# @package _global_
# The shakespeare recipe with a mixture of experts. A token meets as many weights as it does there.
defaults: [shakespeare, _self_]

model:
  experts: 4
  top_k: 2
  feed_forward_width: 256
