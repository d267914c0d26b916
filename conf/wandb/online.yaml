# Online. If that fails, a warning, and offline.
mode: online
