# Muon for the hidden layers' weights, and AdamW for embeddings, the head and everything else.
name: muon
