# Drops by a factor whenever eval.metric stops improving.
name: plateau
