# Schedule-free AdamW. It wants a warm-up, and no decay.
name: schedule_free_adamw
