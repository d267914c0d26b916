"""Registers `hydra/launcher=evenstep`. Hydra accepts launchers from no other namespace."""
