# Made-up tokens, for planning and timing a model before its data is ready.
name: random_tokens
