"""Settings, and what follows from them by arithmetic alone. No torch and no Hydra."""
