"""From settings to objects, and the loop that trains them."""
