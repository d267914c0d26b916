"""What a run read besides its settings: tracing it, recording it, and telling what has changed."""
