"""Checkpoints: safetensors and JSON, checksummed, written aside and renamed. No pickle."""
