# Drops by a factor at milestones, or at an interval.
name: step
