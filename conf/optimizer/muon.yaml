# Muon for the matrices, and AdamW for embeddings and everything else.
name: muon
