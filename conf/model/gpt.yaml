# A decoder-only transformer.
name: gpt
