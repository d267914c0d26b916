# A pretrained causal language model or sequence classifier, in full or with LoRA.
name: huggingface
