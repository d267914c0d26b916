# @package _global_
# Fine-tunes a causal language model on your texts, prompts with completions, or chats.
# Give data.path. For LoRA, add model.lora_rank=16 optimizer.lr=2e-4.
defaults:
  - override /data: text
  - override /model: huggingface
  - override /task: causal_lm
  - override /optimizer: adamw
  - override /scheduler: cosine

model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  context: 512
train:
  batch_size: 8
  duration: 3epochs
  clip_norm: 1.0
optimizer:
  lr: 5e-5
scheduler:
  warmup: 5%
eval:
  every: 1epoch
